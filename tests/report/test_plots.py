import math
import re

import pytest
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.harm.outcome import BeforeAfter, Evaluation, NeuronEffect, Outcome, Removal
from emdash_guard.report.blocks import Dot, DotPlot, Line, LinePlot, Page, Section
from emdash_guard.report.circuits import evaluation_page
from emdash_guard.report.html import Axis, line_axes, render_page
from emdash_guard.report.studies import patch_page
from emdash_guard.stats.intervals import Estimate
from emdash_guard.studies.patch import LayerEffect, Patching, Shift
from tests.support.gate_runs import CLEAN, DASHED, prompts, recording


def drawn(block):
    return render_page(Page("", [Section("", [block])])).partition("<main>")[2]


@pytest.mark.parametrize(("low", "high"), [(0, 0), (0, 0.3), (-0.07, 12), (0, 1e-9), (3, 3)])
def test_an_axis_covers_its_range_with_few_ticks(low, high):
    axis = Axis.over(low, high)
    assert axis.low <= low <= high <= axis.high * (1 + 1e-9)
    assert 2 <= len(axis.ticks) <= 9


def test_a_dot_its_interval_and_its_bound_stand_where_their_values_are():
    html = drawn(DotPlot("", [Dot("a", Estimate(2, 1, 3), "", ticks=[("bound", 5)])]))
    assert '<circle cx="40.0%"' in html
    assert 'class="interval" x1="20.0%" x2="60.0%"' in html
    assert 'class="bound" x1="100.0%"' in html


def test_unbounded_and_missing_figures_stay_on_the_plot():
    odd = [
        Estimate(1, -math.inf, math.inf),
        Estimate(math.inf, 2, math.inf),
        Estimate.exact(math.nan),
    ]
    dots = DotPlot("", [Dot("", estimate, "") for estimate in odd])
    lines = LinePlot("", "", [Line("", list(enumerate(odd))), Line("", [])])
    assert not re.search(r'="[^"]*(inf|nan)', drawn(dots) + drawn(lines))


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["base", "sft", "dpo"], ["base", "sft", "dpo"]),
        (["runs/v2/step-0.jsonl", "runs/v2/step-173.jsonl"], ["0", "173"]),
        (["org/base", "org/tuned"], ["base", "tuned"]),
        ([f"step-{n}000" for n in range(1, 21)], [f"{n}000" for n in range(1, 21, 3)]),
        (["a-very-long-name-of-a-model", "b1"], ["…-of-a-model", "b1"]),
    ],
)
def test_the_names_of_stages_fit_under_a_plot(names, labels):
    x, _ = line_axes(LinePlot("", "", [], x_names=names))
    assert [label for _, label in x.ticks] == labels


def test_compare_writes_a_page(tmp_path):
    stages = {"base": CLEAN, "sft": CLEAN, "dpo": DASHED}
    files = [
        str(recording(tmp_path, dict.fromkeys(prompts(12), answer), f"{name}.jsonl"))
        for name, answer in stages.items()
    ]
    page = tmp_path / "page.html"
    assert CliRunner().invoke(app, ["compare", *files, "--html", str(page)]).exit_code == 0
    for words in ("em_dash rose from", "By stage", "<polyline"):
        assert words in page.read_text(encoding="utf-8")
    for refused in (files[0], str(tmp_path / "nowhere/page.html")):
        assert CliRunner().invoke(app, ["compare", *files, "--html", refused]).exit_code == 2


@pytest.mark.parametrize("share", [Estimate(0.5, 0.4, 0.6), None])
def test_patching_shows_shares_only_where_it_has_them(share):
    shift = Shift(plain=1, instructed=0, change=Estimate(-1, -2, 0))
    found = Patching(
        model="demo",
        marker="em_dash",
        contrast="comma",
        instruction="Stop.",
        contexts=5,
        log_odds=shift,
        probability=shift,
        dial=None,
        layers=[LayerEffect(layer=0, change=shift.change, share=share)],
        halfway=None,
        circuit_layers=[],
        upstream=[],
        notes=[],
    )
    html = render_page(patch_page(found))
    assert ("share of the effect" in html, "█" * 10 + "·" * 10 in html) == (bool(share),) * 2


def outcome(name, neurons, removed, marks=9):
    fall = removed and Estimate(removed, removed - 0.1, removed + 0.05)
    removals = [
        Removal(
            marker=marker,
            marks=marks,
            expected=marks,
            rate=None,
            suppression=suppression,
            expected_suppression=None,
            substitutes={substitute: 2},
        )
        for marker, suppression, substitute in (
            ("em_dash", fall, "colon"),
            ("semicolon", fall and Estimate(1, -3.7, 1), "full_stop"),
        )
    ]
    return Outcome(
        name=name,
        neurons=neurons,
        markers=removals,
        length=Estimate.exact(80),
        unanswered=0,
        perplexity=removed and Estimate(0.013, 0.01, 0.02),
        kl=None,
    )


def test_an_evaluation_shows_each_markers_effect_beside_the_damage():
    evaluation = Evaluation(
        model="demo",
        marker="em_dash",
        responses=40,
        passages=20,
        unsteered=outcome("unsteered", 0, None),
        circuit=outcome("circuit", 25, 0.9, marks=0),
        controls=[outcome("random", 25, 0.1)],
        ladder=[outcome("first 5", 5, 0.4)],
        neurons=[NeuronEffect(neuron="L3 N7", score=1, effect=Estimate(-2, -3, -1))],
        correlation=None,
        examples=[BeforeAfter(prompt="Hi", before="A—b; c", after="A, b")],
        notes=[],
    )
    html = render_page(evaluation_page(evaluation))
    assert (
        "em_dash falls by 90.0% (80.0% to 95.0%); semicolon shows no clear change (9 before and 0 "
        "after). Perplexity changes by +1.30%."
    ) in html
    for words in ("Share of semicolon removed", "full stop", "b<mark>;</mark>", "not enough to be"):
        assert words in html
    assert "On 40 held-out responses of demo and 20 held-out passages" in html
    for words in ("90% (80% to 95%)", "+1.3% (+1.0% to +2.0%)", "L3 N7", "A<mark>—</mark>b"):
        assert words in html
