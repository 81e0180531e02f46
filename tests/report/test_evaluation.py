"""The reports of `evaluate` and `mine`, on evaluations that are built by hand."""

import math
from io import StringIO

import pytest
import typer
from markdown_it import MarkdownIt
from rich.console import Console
from typer.testing import CliRunner

from emdash_guard.cli.options import MarkdownOption, show
from emdash_guard.errors import InputError
from emdash_guard.harm import outcome as data
from emdash_guard.report.blocks import Command
from emdash_guard.report.evaluation import evaluation_page, mined_page
from emdash_guard.report.html import render_page
from emdash_guard.report.markdown import render_markdown
from emdash_guard.report.terminal import print_page
from emdash_guard.stats.intervals import Estimate
from emdash_guard.steering.circuit import load_circuit
from tests.report.test_run_report import Parsed

MOST = Estimate(0.975, 0.93, 0.99)


def about(value):
    return Estimate(value, value * 0.8, value * 1.2)


def damage(kl):
    def figures(kl, perplexity):
        return {"perplexity": perplexity, "kl": about(kl), "agreement": Estimate.exact(1 - 4 * kl)}

    kinds = [
        data.KindDamage(kind="code", **figures(kl / 2, Estimate(0.001, -math.inf, math.inf))),
        data.KindDamage(kind="typeset", **figures(2 * kl, about(0.013))),
    ]
    return data.Damage(
        kinds=kinds, lost=[], rounding_floor=None, tokens=900, **figures(kl, about(0.004))
    )


def outcome(name, marks, fall=None, quoted=10, neurons=0):
    use = data.LiteralUse(asked=10, unsteered=10, steered=quoted, share=about(quoted / 10))
    removal = data.Removal(
        marker="em_dash",
        marks=marks,
        expected=33.3,
        rate=about(marks / 40),
        suppression=fall,
        expected_suppression=Estimate(0.555, 0.5, 0.6),
        substitutes={"colon": 2},
        literal={"quote": use},
    )
    return data.Outcome(
        name=name,
        neurons=neurons,
        length=about(400),
        unanswered=0,
        perplexity=fall and about(0.013),
        kl=None,
        markers=[removal],
        damage=damage(0.0004),
    )


def habit(marker, before, after, change=None, status="pass"):
    return data.Habit(
        marker=marker,
        decoding="sampled",
        answers=100,
        before=about(before / 100),
        after=about(after / 100),
        marks_before=before,
        marks_after=after,
        change=change,
        status=status,
        reason=f"The reason of {marker}.",
    )


def evaluation(divergence="pass", ability="pass", bits=8, habits=(), **changes):
    statuses = [divergence, ability, *(each.status for each in habits)]
    harm = data.Harm(
        verdict=min(statuses, key=["fail", "not shown", "pass"].index),
        divergence=data.Divergence(
            status=divergence,
            reason="The reason of the KL.",
            rounded=[
                data.Rounded(bits=bits, damage=damage(kl))
                for bits, kl in ((8, 0.001), (6, 0.01), (4, 0.1))
            ],
            less_than_bits=bits,
            budget=0.02,
            budget_bits=6,
            worst_kind="typeset",
            spent=0.0008,
        ),
        ability=[
            data.Ability(
                name="quick set",
                status=ability,
                reason="The reason of the questions.",
                questions=240,
                before=143,
                after=141,
                lost=5,
                gained=3,
                loss=Estimate(0.008, -0.01, 0.0312),
            )
        ],
        writing=[
            data.Writing(
                name="length",
                decoding="sampled",
                status="pass",
                reason="",
                unit="characters per answer",
                before=412,
                after=409,
            )
        ],
        habits=[habit("triad", 44, 45), habit("em_dash", 60, 3, "fell"), *habits],
    )
    fields = {
        "model": "demo",
        "base": "demo",
        "edit": "circuit",
        "circuit_name": "dashes.yaml",
        "responses": 100,
        "passages": 20,
        "unsteered": outcome("unsteered", 120),
        "circuit": outcome("circuit", 3, MOST, neurons=25),
        "examples": [
            data.BeforeAfter(prompt="Hi", before="So it is—I hope.", after="So it is, I hope.")
        ],
    }
    return data.Evaluation(harm=harm, **fields | changes)


def in_terminal(page):
    text = StringIO()
    print_page(page, Console(file=text, width=140))
    return text.getvalue()


def rendered(markdown):
    return Parsed(MarkdownIt().enable("table").render(markdown))


def forms(page):
    """The text that a reader sees in the terminal, in Markdown and in HTML."""
    html = Parsed(render_page(page).partition("</style>")[2].replace("</td>", " </td>"))
    texts = in_terminal(page), rendered(render_markdown(page)).text, html.text
    return [" ".join(text.split()) for text in texts]


def assert_in_order(page, *parts):
    for text in forms(page):
        for part in parts:
            assert part in text
            text = text.partition(part)[2]


def test_every_form_tells_the_same_story_in_the_same_order():
    assert_in_order(
        evaluation_page(evaluation(), Command("To ship it", "emdash-guard export")),
        "PASS",
        "It removes 97% of the em dashes, and changes the model less than 8-bit quantisation does.",
        "demo with the circuit dashes.yaml",
        "A circuit turns",
        "Quantisation rounds",
        "down 97% (range 93% to 99%). 120 before and 3 after",
        "it uses 4% of the budget",
        "143 of 240 before, and 141 after. 5 became wrong, and 3 became right.",
        "up to 3.2 in 100",
        "from 412 to 409 characters",
        "KL measures",
        "this edit 0.00040 0.00080 (typeset text) 99.8%",
        "6-bit quantisation 0.0100 0.0200 (typeset text) 96.0%",
        "3 left in 100 answers",
        "Lists of three: in 45% of answers",
        "Answers with the habit",
        "So it is, I hope.",
        "emdash-guard export",
    )


def test_a_failure_gives_its_reasons_first_and_does_not_boast_of_4_bits():
    risen = habit("semicolon", 2, 30, "rose", "fail")
    failed = evaluation("fail", bits=4, habits=[risen])
    failed = failed.model_copy(
        update={"circuit": failed.circuit.model_copy(update={"damage": damage(0.03)})}
    )
    assert_in_order(
        evaluation_page(failed),
        "FAIL",
        "more than 6-bit quantisation does. The edited model brings on another habit.",
        "The reason of the KL.",
        "The reason of semicolon.",
        "down 97%",
        "Semicolons (failed): up from 2 to 30, in 100 answers.",
    )


def test_what_was_not_shown_never_reads_as_no_harm():
    page = evaluation_page(evaluation(ability="not shown"))
    assert_in_order(
        page, "NOT SHOWN", "not a pass", "The reason of the questions.", "rule out a loss"
    )
    assert not any("PASS" in text or "could be up to" in text for text in forms(page))


@pytest.mark.parametrize(
    ("before", "after", "fall", "gist", "line"),
    [
        (
            7,
            0,
            Estimate(1, 0.3, 1),
            "not shown to remove",
            "7 before and 0 after: too few to be sure",
        ),
        (90, 0, Estimate(1, 0.957, 1), "removes at least 95% of", "down at least 95%"),
        (900, 1, Estimate(0.999, 0.99, 0.9999), "removes 99% of", "down 99% (range 99% to 99%)"),
        (90, 85, Estimate(0.05, -0.2, 0.3), "not shown to remove", "No fall was shown"),
    ],
)
def test_no_fall_is_made_to_look_better_than_it_is(before, after, fall, gist, line):
    found = evaluation(unsteered=outcome("", before), circuit=outcome("circuit", after, fall))
    assert_in_order(evaluation_page(found), gist, line)


def test_lost_quoting_stands_beside_a_verdict_that_still_passes():
    page = evaluation_page(evaluation(circuit=outcome("circuit", 3, MOST, quoted=1)))
    assert_in_order(page, "PASS", "Warning: the model now", "What improved", "in 1 of 10 answers")


@pytest.mark.parametrize(
    ("edit", "named"), [("adapter", "base with the adapter tuned"), ("model", "After: tuned")]
)
def test_an_edit_may_be_no_circuit_and_remove_nothing(edit, named):
    sides = {
        side: outcome(side, 0).model_copy(update={"markers": []})
        for side in ("unsteered", "circuit")
    }
    found = evaluation(edit=edit, model="tuned", base="base", circuit_name=None, **sides)
    assert_in_order(evaluation_page(found), "not shown to remove", named, "No habit clearly fell")


def test_the_tables_for_specialists_are_folded_or_last():
    page = evaluation_page(
        evaluation(
            controls=[outcome("random", 110, Estimate(0.1, 0, 0.15), neurons=25)],
            ladder=[outcome("first 5", 70, about(0.4), neurons=5)],
            neurons=[data.NeuronEffect(neuron="L3 N7", score=1, effect=Estimate(-2, -3, -1))],
        )
    )
    assert_in_order(page, "So it is, I hope.", "random", "first 5", "colon", "L3 N7")
    html = render_page(page)
    for words in ("Share of em_dash removed", "10% (0% to 15%)", "+1.3% (+1.0% to +1.6%)"):
        assert words in html
    assert "+0.10% (too little text for a range)" in html.partition("<details>")[2]
    assert len(in_terminal(evaluation_page(evaluation())).splitlines()) < 50


def test_mining_gives_each_habit_one_figure_and_says_how_it_ended():
    mined = data.Fitted(
        evaluation=evaluation(),
        stopped="it met its target",
        cut_short=[],
        rejected=["Nine failed."],
    )
    page = mined_page(load_circuit("demo"), mined, Command("To gate it", "pytest"))
    assert_in_order(page, "120 before and 3 after", "because it met its target", "Nine failed.")
    assert not any(figure in text for text in forms(page) for figure in ("55", "33.3", "60%"))
    assert "emdash-guard fix" not in in_terminal(page)

    more = {"rounds": 3, "left": {"em_dash": "The budget ran out."}, "replacements": [" Indeed"]}
    page = mined_page(load_circuit("demo"), mined.model_copy(update=more))
    shown = "Em dashes", "The budget ran out.", "3 rounds", "Indeed", "emdash-guard fix"
    assert_in_order(page, "Where it fell short", *shown)


def test_a_models_text_cannot_mention_link_or_break_out_in_markdown():
    text = "Hi @ada—see #12 and GH-3 </details> | ![x](https://a.b/c.png)\n# <img src=x> `"
    hostile = data.BeforeAfter(prompt=text, before=text, after=text.replace("—", ", "))
    page = rendered(render_markdown(evaluation_page(evaluation(examples=[hostile] * 2))))
    plain = rendered(render_markdown(evaluation_page(evaluation(examples=[hostile]))))
    assert not {"img", "a", "h1"} & set(page.tags)
    assert page.tags.count("td") == plain.tags.count("td") + 2
    assert not any(words in page.text for words in ("@ada", "#12", "GH-3"))
    assert "Hi @ada, see #12 and GH-3 </details> | ![x]" in page.text.replace("\u200b", "")


def test_markdown_fits_a_pull_request_and_loses_its_details_first():
    long = data.BeforeAfter(prompt="&" * 500, before="&" * 140, after="@" * 140)
    markdown = render_markdown(evaluation_page(evaluation(examples=[long] * 60)))
    assert len(markdown) < 65_000
    for words in ("PASS", "What is left", "Every habit", "left out to fit"):
        assert words in markdown


def test_markdown_replaces_only_its_own_file(tmp_path):
    app, own, foreign = typer.Typer(), tmp_path / "harm.md", tmp_path / "README.md"

    @app.command()
    def command(markdown: MarkdownOption = None):
        show(evaluation_page(evaluation()), None, None, markdown)

    def run(path):
        return CliRunner().invoke(app, ["--markdown", str(path)])

    assert [run(path).exit_code for path in (own, own, tmp_path / "a.html")] == [0, 0, 2]
    assert "It removes 97%" in own.read_text("utf-8")
    foreign.write_text("Mine.")
    refused = run(foreign)
    assert (type(refused.exception), refused.stdout) == (InputError, "")
    assert foreign.read_text() == "Mine."
