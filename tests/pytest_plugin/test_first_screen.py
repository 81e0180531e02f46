"""What a red gate says first, and that the commands which it gives work."""

import shlex

import pytest
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.gate.result import Check
from emdash_guard.gate.run_folder import read_run
from emdash_guard.report.run.wording import estimate
from tests.support.gate_runs import CLEAN, DASHED, prompts, recording, suite, varied
from tests.support.loopback import LoopbackServer
from tests.support.tiny_models import save_tiny_model

ASKED = prompts(50)
SHARE = "tests: [{name: dashes, share: {max: 8%}}]"


def model(project, name, dashed):
    answers = {prompt: DASHED if n < dashed else CLEAN for n, prompt in enumerate(ASKED)}
    return f"--model={recording(project.path, answers, name).name}"


def command(run, start):
    [line] = [line for line in run.outlines if line.strip().startswith(start)][:1]
    return shlex.split(line)[1:]


def test_it_says_what_failed_beside_the_last_release(pytester):
    suite(pytester.path, ASKED, SHARE)
    recording(pytester.path, dict(zip(ASKED, [CLEAN] * 49 + [DASHED], strict=True)), "old.jsonl")
    pytester.runpytest("--model=old.jsonl", "--emdash-out=old")
    new = model(pytester, "new.jsonl", 18)
    run = pytester.runpytest(new, "--emdash-out=new", "--emdash-baseline=old", "--tb=no")
    sentence = "36% of replies have an em dash; the last release had 2.0%, and the limit is 8%."
    files = [
        (pytester.path / "new" / name).read_text("utf-8") for name in ("report.md", "report.html")
    ]
    for text in (run.stdout.str(), *files):
        parts = [
            sentence,
            "A bold claim",
            "last release",
            "emdash-guard fix --run new",
            "interval",
        ]
        places = [text.replace("\\", "").find(part, text.find(sentence)) for part in parts]
        assert min(places) >= 0
        assert places[-2:] == sorted(places)[-2:]


@pytest.mark.parametrize(("dashed", "fall"), [(10, "only 5?% fewer"), (30, "no fewer")])
def test_it_says_what_an_instruction_did(pytester, dashed, fall):
    suite(
        pytester.path,
        ASKED,
        "tests: [{name: t, compliance: {instruction: Stop., min_reduction: 80%}}]",
    )
    answers = {
        prompt + instruction: DASHED if n < count else CLEAN
        for instruction, count in (("", 21), ("\n\nStop.", dashed))
        for n, prompt in enumerate(ASKED)
    }
    run = pytester.runpytest(f"--model={recording(pytester.path, answers).name}")
    run.stdout.fnmatch_lines([f'Told "Stop.", the model writes {fall} em dashes; * is 80% fewer.*'])


def test_a_pass_has_no_such_sections(pytester):
    suite(pytester.path, ASKED, SHARE)
    run = pytester.runpytest(model(pytester, "m.jsonl", 0), "--emdash-out=run")
    page = (pytester.path / "run/report.html").read_text("utf-8")
    for heading in ("What failed", "What to do next", "Rates against bounds"):
        assert heading not in run.stdout.str() + page


def test_the_remedy_for_a_changed_test_judges_the_old_responses_again(pytester):
    suite(pytester.path, ASKED, SHARE)
    clean = model(pytester, "m.jsonl", 0)
    pytester.runpytest(clean, "--emdash-out=old")
    suite(pytester.path, ASKED, SHARE.replace("max", "marker: colon, max"))
    run = pytester.runpytest(clean, "--emdash-baseline=old", "--emdash-out=new")
    assert run.ret == 1
    assert pytester.runpytest(*command(run, "pytest ")).ret == 0
    assert pytester.runpytest(clean, "--emdash-baseline=new-baseline", "--emdash-out=new").ret == 0


def test_the_remedy_for_new_prompts_asks_the_last_release_where_it_was_served(pytester):
    suite(pytester.path, prompts(50, "Old"), SHARE)
    with LoopbackServer(lambda body: varied(CLEAN, body)) as server:
        served = ["--model=m", f"--emdash-endpoint={server.url}", "--emdash-server-sampling"]
        pytester.runpytest(*served, "--emdash-out=old")
        suite(pytester.path, ASKED, SHARE)
        clean = model(pytester, "m.jsonl", 0)
        run = pytester.runpytest(clean, "--emdash-baseline=old", "--emdash-out=new")
        anew = command(run, "pytest . --model=m ")
        assert (run.ret, anew[1:4]) == (1, served)
        assert pytester.runpytest(*anew).ret == 0
        assert pytester.runpytest(*served, "--emdash-baseline=new-baseline").ret == 0


def test_the_options_that_a_run_keeps_hold_no_password(pytester):
    suite(pytester.path, ASKED, SHARE)
    with LoopbackServer(lambda body: varied(CLEAN, body)) as server:
        url = server.url.replace("//", "//ada:hunter2@")
        pytester.runpytest("--model=m", f"--emdash-endpoint={url}", "--emdash-out=run")
    assert read_run(pytester.path / "run").model_options == [f"--emdash-endpoint={server.url}"]


@pytest.mark.parametrize(
    ("marker", "many"),
    [("any_dash", "dashes"), ("semicolon", "semicolons"), ("jargon", 'uses of jargon ("synergy")')],
)
def test_a_rate_names_its_marks_in_plain_words(pytester, marker, many):
    body = "markers: {jargon: {words: [synergy]}}\n"
    suite(pytester.path, ASKED, f"{body}tests: [{{name: few, rate: {{marker: {marker}, max: 0}}}}]")
    answers = dict.fromkeys(ASKED, f"{DASHED} We want synergy; they do not.")
    run = pytester.runpytest(f"--model={recording(pytester.path, answers).name}")
    run.stdout.fnmatch_lines([f"Replies have [0-9]*[0-9] {many} per 1,000 characters; *"])


def test_the_guard_that_it_offers_turns_the_gate_green(pytester, tmp_path):
    letters = ", ".join("bcdefghijklmpqrstuvwxz")
    body = f"max_tokens: 40\nmax_unanswered: 90%\nmarkers: {{letters: {{words: [{letters}]}}}}\n"
    body += "decoding: {hot: {temperature: 1, samples: 1}}\n"
    suite(
        pytester.path, prompts(20), body + "tests: [{name: none, rate: {marker: letters, max: 0}}]"
    )
    own = [f"--model={save_tiny_model('llama', tmp_path / 'model')}", "--emdash-cache=cache"]
    red = pytester.runpytest(*own, "--emdash-device=cpu", "--emdash-out=red")
    assert red.ret == 1
    guarded = command(red, "pytest ")
    assert (guarded[2], guarded[-1]) == ("--emdash-device=cpu", "--emdash-marker=letters")
    assert pytester.runpytest(*guarded, own[1]).ret == 0
    printed = CliRunner().invoke(
        app, ["serve", own[0][8:], "--markers=red/run.markers.yaml", "--print"]
    )
    assert '"words":' in printed.stdout


@pytest.mark.parametrize(
    ("scale", "value", "most", "shown"),
    [
        ("rate", 0.5004, 0.5, "0.5004"),
        ("share", 0.08004, 0.08, "8.004%"),
        ("rate", 0.7, 0.5, "0.70"),
    ],
)
def test_a_failure_shows_the_digits_that_break_its_bound(scale, value, most, shown):
    figures = {"estimate": value, "low": value, "high": value, "min": None, "max": most}
    assert estimate(Check(measure="m", scale=scale, holds=False, settled=True, **figures)) == shown
