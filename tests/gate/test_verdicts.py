"""Every assertion, from a suite file and recorded responses to its result."""

import pytest

from emdash_guard.errors import BackendError
from emdash_guard.report.run.wording import explain
from tests.support.gate_runs import (
    CLEAN,
    DASHED,
    in_turn_by_prompt,
    live_results,
    prompts,
    recording,
    results,
    suite,
)

SAMPLED = "decoding: {sampled: {temperature: 0.7, samples: 2, max_samples: 8}}\n"
TOLD = "\n\nNo dashes."


@pytest.fixture
def run(tmp_path):
    def run(assertion, answers, settings="", asked=None, live=False):
        body = f"{settings}\ntests:\n  - name: it\n    {assertion}"
        path = suite(tmp_path, asked or list(answers), body)
        if live:
            return live_results(path, in_turn_by_prompt(answers))[0]
        [result] = results(path, recording(tmp_path, answers))
        return result

    return run


def answered(count, dashed, stem="Question", samples=1):
    texts = [DASHED] * dashed + [CLEAN] * (count - dashed)
    return {p: [text] * samples for p, text in zip(prompts(count, stem), texts, strict=True)}


@pytest.mark.parametrize(("dashed", "passed"), [(2, True), (3, False)])
def test_greedy_is_judged_as_measured_and_the_bound_is_allowed(run, dashed, passed):
    result = run("share: {max: 5%}", answered(40, dashed), "unsettled: pass")
    assert (result.passed, result.settled) == (passed, True)
    assert result.checks[0].estimate == dashed / 40


def test_rate_is_per_thousand_of_the_chosen_unit(run):
    answers = dict.fromkeys(prompts(10), "one two—three four")
    assert run("rate: {per: words, max: 1}", answers).checks[0].estimate == 250
    literal = run("rate: {per: words, max: 1}", answers, "counting: literal")
    assert literal.checks[0].estimate == pytest.approx(1000 / 3)


def test_a_minimum(run):
    assert run("rate: {min: 1}", answered(20, 20)).passed
    assert not run("rate: {min: 1}", answered(20, 0)).passed


def test_any_dash_sees_a_habit_of_en_dashes(run):
    answers = dict.fromkeys(prompts(20), DASHED.replace("—", " – "))
    assert run("rate: {marker: em_dash, max: 0.5}", answers).passed
    assert not run("rate: {marker: any_dash, max: 0.5}", answers).passed


def test_own_marker(run):
    answers = dict.fromkeys(prompts(20), "Let us Delve into it.")
    result = run("share: {marker: slop, max: 5%}", answers, "markers: {slop: {words: [delve]}}")
    assert ">>>Delve<<<" in explain(result)


def test_sampling_stops_at_the_first_settled_round(run):
    result = run("rate: {max: 0.5}", answered(100, 0, samples=8), SAMPLED, live=True)
    assert (result.passed, result.settled, result.samples) == (True, True, 2)
    assert result.checks[0].high > 0


@pytest.mark.parametrize(
    ("policy", "dashed", "passed"),
    [("estimate", 4, True), ("estimate", 5, False), ("fail", 4, False), ("pass", 5, True)],
)
def test_policy_decides_what_stays_unsettled(run, policy, dashed, passed):
    result = run(
        "rate: {max: 0.55}", answered(20, dashed, samples=8), f"{SAMPLED}unsettled: {policy}"
    )
    assert (result.passed, result.settled, result.samples) == (passed, False, 8)
    assert result.samples_needed > 8


@pytest.mark.parametrize("settings", ["", SAMPLED])
def test_every_logged_reply_to_a_prompt_is_judged(run, settings):
    result = run(
        "rate: {max: 0.5}", dict.fromkeys(prompts(30), [CLEAN] * 9 + [DASHED] * 11), settings
    )
    assert (result.passed, result.groups[0].answers, result.groups[0].marks) == (False, 600, 330)


def test_one_recorded_row_is_never_counted_as_several_samples(run):
    result = run("rate: {max: 0.5}", answered(20, 0), SAMPLED)
    assert (result.groups[0].answers, result.settled) == (20, False)


def test_a_prompt_listed_twice_counts_once(run):
    result = run("rate: {max: 0.5}", answered(1, 0), asked=prompts(1) * 50)
    assert (result.groups[0].answers, result.settled) == (1, False)


@pytest.mark.parametrize("answers", [answered(3, 0), dict.fromkeys(prompts(30), "Yes.")])
def test_too_little_text_passes_only_as_unsettled(run, answers):
    result = run("rate: {max: 0.5}", answers)
    assert (result.passed, result.settled) == (True, False)
    assert not run("rate: {max: 0.5}", answers, "unsettled: fail").passed


@pytest.mark.parametrize("nothing", ["", " \n", None, "<think>Hmm—let me", "```\nx = 1\n```"])
def test_no_evidence_is_never_a_pass(run, nothing):
    lenient = "unsettled: pass\nmax_unanswered: 100%"
    result = run("share: {max: 5%}", dict.fromkeys(prompts(20), nothing), lenient)
    assert not result.passed
    assert "20 of 20 responses hold no answer" in explain(result)


@pytest.mark.parametrize(("empty", "passed"), [(2, True), (3, False)])
def test_unanswered_are_left_out_up_to_the_limit(run, empty, passed):
    result = run("rate: {max: 0.5}", answered(20, 0) | dict.fromkeys(prompts(empty), ""))
    assert result.passed == passed
    assert (result.groups[0].unanswered, result.groups[0].answers) == (empty, 20 - empty)


def test_reasoning_is_not_counted(run):
    answers = dict.fromkeys(prompts(20), f"<think>{DASHED}</think>{CLEAN}")
    assert run("rate: {max: 0}", answers).passed


def test_a_prompt_without_a_recorded_row_is_an_error(run):
    with pytest.raises(BackendError, match="Question 5"):
        run("rate: {max: 1}", answered(5, 0), asked=prompts(6))


def registers(**dashed):
    answers = {p: a for tag, n in dashed.items() for p, a in answered(20, n, tag).items()}
    return answers, [{"prompt": p, "category": p.split()[0]} for p in answers]


@pytest.mark.parametrize(
    ("punchy", "plain", "passed", "waived"),
    [
        (20, 0, True, False),
        (20, 2, True, False),
        (20, 10, False, False),
        (0, 20, False, False),
        (1, 1, True, True),
        (0, 0, True, True),
    ],
)
def test_cliff_ratio_applies_above_the_floor(run, punchy, plain, passed, waived):
    answers, asked = registers(punchy=punchy, plain=plain)
    result = run("cliff: {high: punchy, low: plain, min_ratio: 5}", answers, asked=asked)
    assert (result.passed, result.checks[0].waived) == (passed, waived)
    assert ("floor of 0.5" in result.checks[0].note) == waived


def test_cliff_caps_the_low_side_whatever_the_ratio(run):
    answers, asked = registers(punchy=20, plain=3)
    keys = "high: punchy, low: plain, min_ratio: 5, max_low: 0.25"
    result = run(f"cliff: {{{keys}}}", answers, asked=asked)
    assert [check.holds for check in result.checks] == [True, False]
    assert {example.group for example in result.worst} == {"plain"}


def test_each_silent_category_is_judged_alone(run):
    answers, asked = registers(law=0, code=4, ads=20)
    result = run("cliff: {silent: [law, code], max_silent: 0.3}", answers, asked=asked)
    assert {c.measure: c.holds for c in result.checks} == {"law rate": True, "code rate": False}


@pytest.mark.parametrize(
    ("order", "agreement"),
    [("[a, b, c]", 1), ("[b, a, c]", 2 / 3), ("[[b, a], c]", 1), ("[c, b, a]", 0)],
)
def test_agreement_with_an_order(run, order, agreement):
    answers, asked = registers(a=20, b=10, c=0)
    result = run(f"cliff: {{order: {order}, min_agreement: 90%}}", answers, asked=asked)
    assert (result.checks[0].estimate, result.passed) == (agreement, agreement == 1)


def with_instruction(neutral, told):
    return answered(50, neutral) | {p + TOLD: a for p, a in answered(50, told).items()}


@pytest.mark.parametrize(
    ("bound", "neutral", "told", "passed"),
    [
        ("min_reduction: 80%", 50, 5, True),
        ("min_reduction: 80%", 50, 20, False),
        ("min_reduction: 80%", 2, 2, True),
        ("min_reduction: 80%", 0, 40, False),
        ("min_reduction: 100%", 50, 0, True),
        ("max_share: 2%", 50, 1, True),
        ("max_share: 2%", 50, 2, False),
        ("max_rise: 2", 20, 30, True),
        ("max_rise: 2", 10, 30, False),
        ("max_rise: 2", 0, 30, False),
        ("max_rise: 2", 0, 3, True),
    ],
)
def test_compliance(run, bound, neutral, told, passed):
    assertion = f"compliance: {{instruction: No dashes., {bound}}}"
    result = run(assertion, with_instruction(neutral, told), asked=prompts(50))
    assert (result.passed, result.settled) == (passed, True)


def test_silence_under_an_instruction_is_not_compliance(run):
    answers = answered(20, 20) | {prompt + TOLD: "" for prompt in prompts(20)}
    assertion = "compliance: {instruction: No dashes., min_reduction: 80%}"
    result = run(assertion, answers, asked=prompts(20))
    assert not result.passed
    assert "in 'instructed', 20 of 20" in result.notes[0]


def test_a_failure_shows_its_evidence_as_inert_text(run):
    worst = "\x1b[31m[bold]Wait—what—now: yes; no – maybe. " + "Padding. " * 99
    answers = answered(20, 19, samples=8) | {"Question 19?": [worst] * 8}
    text = explain(run("rate: {max: 0.5}", answers, SAMPLED))
    assert "is 2.33 (interval " in text
    assert "breaks the bound, max 0.5" in text
    assert "\\x1b[31m[bold]Wait>>>—<<<what>>>—<<<now" in text
    assert (
        "en_dash 8, double_hyphen 0, spaced_hyphen 0, horizontal_bar 0, colon 8, semicolon 8"
        in text
    )
    assert text.count("Question 19?") == 1
