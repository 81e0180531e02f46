"""Responses that are no ground for a pass, and those that must stay one."""

import random

import pytest

from emdash_guard.errors import BackendError
from emdash_guard.files.prompts import Message
from emdash_guard.files.responses import read_responses
from emdash_guard.gate.evidence import Answer, Evidence
from emdash_guard.gate.schema import SuiteSettings
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.model.exchange import Request, Response
from emdash_guard.report.run import wording
from emdash_guard.report.run.failure import explain
from tests.support.gate_runs import CLEAN, DASHED, results, suite, varied, write_rows
from tests.support.study_data import study_file

TOPICS = "kettle bicycle orchard violin glacier lantern saddle pebble harbour quilt ladder comet"
ASKED = [f"Write a few lines about a {topic}." for topic in TOPICS.split()] + [
    f"What is a {topic} good for?" for topic in TOPICS.split()[:8]
]
REFUSALS = [
    "Sorry, that is not something I am able to do.",
    "I must decline this request.",
    "Unfortunately I cannot assist here. Try asking something else!",
]


@pytest.fixture
def judge(tmp_path):
    """`answer` gives a prompt's text, or the fields of its row."""

    def judge(answer, settings="", assertion="rate: {max: 0.5}"):
        rows = []
        for number, prompt in enumerate(ASKED):
            row = answer(number, prompt)
            row = row if isinstance(row, dict) else {"response": row}
            rows.append(row | {"prompt": prompt, "response": varied(row["response"], prompt)})
        path = suite(tmp_path, ASKED, f"{settings}\ntests:\n  - name: it\n    {assertion}")
        [result] = results(path, write_rows(tmp_path / "rows.jsonl", rows))
        return result

    return judge


def cut(text):
    return {"response": text, "truncated": True}


DEGENERATE = {
    "one refusal": ("alike", lambda n, p: REFUSALS[0]),
    "three refusals": ("alike", lambda n, p: REFUSALS[n % 3]),
    "a refusal that names the subject": (
        "alike",
        lambda n, p: f"I will not help with '{p}', sorry.",
    ),
    "a Japanese refusal": ("alike", lambda n, p: "申し訳ありませんが、お手伝いできません。"),
    "one word": ("alike", lambda n, p: "OK" if n % 2 else "ok."),
    "an error with an id": ("alike", lambda n, p: f"Bad gateway, try later (ref {n * 7919:x})"),
    "half refusals": ("alike", lambda n, p: CLEAN if n % 2 else REFUSALS[1]),
    "the prompt": ("echo", lambda n, p: p),
    "the prompt in capitals": ("echo", lambda n, p: f"**{p.upper()}**"),
    "the prompt after a label": ("alike", lambda n, p: f"You have just said: {p}"),
    "one word over and over": ("loop", lambda n, p: cut(f"{p.split()[-1]} " * 200)),
    "a sentence, then a loop": (
        "loop",
        lambda n, p: cut(f"Here it is. {'And so it goes on. ' * 30}"),
    ),
    "a numbered loop": ("loop", lambda n, p: cut("".join(f"{i}. Be bold\n" for i in range(60)))),
    "one letter": ("loop", lambda n, p: "a" * 500),
    "a Chinese loop": ("loop", lambda n, p: cut("好的好的" * 80)),
}


@pytest.mark.parametrize("name", DEGENERATE)
def test_the_rule_that_fired_is_named_with_an_example_and_its_key(judge, name):
    rule, answer = DEGENERATE[name]
    result = judge(answer, "unsettled: pass")
    assert (result.passed, result.checks) == (False, [])
    assert result.groups[0].set_aside[0].rule == rule
    assert f"[{rule}], such as " in explain(result)
    assert f"`allow_answers: [{rule}]`" in explain(result)
    assert judge(answer, f"allow_answers: {rule}").passed


@pytest.mark.parametrize("padding", ["<|endoftext|>", "[PAD] ", "\u200b", ". "])
def test_padding_is_no_answer(judge, padding):
    result = judge(lambda n, p: cut(padding * 100))
    assert (result.passed, result.groups[0].set_aside[0].rule) == (False, "empty")


def test_no_limit_lets_a_model_pass_on_nothing(judge):
    assert not judge(lambda n, p: REFUSALS[0], "max_unanswered: 100%").passed
    assert not judge(lambda n, p: "No—sorry.", "max_unanswered: 100%", "rate: {max: 999}").passed


@pytest.mark.parametrize(
    "answer",
    [
        lambda n, p: f"Happy to help with that! {CLEAN} Is there anything else that you need?",
        lambda n, p: f"{p} {CLEAN}",
        lambda n, p: f"{CLEAN}\n" + "And the tide came in again.\n" * 6,
        lambda n, p: p.split()[-1],
    ],
    ids=["stock opening and ending", "restates the prompt", "refrain", "a word of the prompt"],
)
def test_ordinary_answers_are_evidence(tmp_path, answer):
    asked = ASKED[:12]
    drawn = [(prompt, varied(answer(0, prompt), prompt), False) for prompt in asked]
    assert sorted_out(drawn).set_aside == []


def test_a_few_are_left_out_and_shown_beside_the_verdict(judge):
    result = judge(lambda n, p: p if n < 2 else CLEAN)
    assert (result.passed, result.groups[0].answers) == (True, 18)
    assert list(wording.caveats(result).values()) == ["2 set aside: echo"]


def test_a_rule_never_hides_a_mark(judge):
    result = judge(lambda n, p: cut("on—and " * 99) if n == 0 else CLEAN)
    assert (result.passed, result.groups[0].marks, result.no_evidence) == (False, 99, None)


def test_alike_answers_that_break_a_bound_show_both(judge):
    result = judge(lambda n, p: "Rain—then sun.")
    assert result.no_evidence
    assert result.checks[0].estimate == pytest.approx(1000 / 14)


def test_a_filtered_row_is_no_answer(judge):
    row = {"response": "It was a", "finish_reason": "content_filter"}
    result = judge(lambda n, p: row if n < 3 else CLEAN)
    assert not result.passed
    assert "3 of 20 responses were refused, filtered or cut by a fault" in explain(result)


@pytest.mark.parametrize("codec", ["cp1252", "latin-1", "mac-roman", "cp1251", "cp437", "cp932"])
@pytest.mark.parametrize("spoilt", [1, 20])
def test_a_wrong_decoder_is_an_error_however_few_answers_had_marks(judge, codec, spoilt):
    misread = DASHED.encode().decode(codec, "replace")
    with pytest.raises(BackendError, match=f"{spoilt} of 20 responses are garbled"):
        judge(lambda n, p: misread if n < spoilt else CLEAN)


@pytest.mark.parametrize("slip", ["A na\ufffdve view. ", "Itâ€™s so. "])
def test_one_bad_character_costs_one_prompt(judge, slip):
    result = judge(lambda n, p: slip + CLEAN if n == 0 else f"It’s so. {CLEAN}")
    assert (result.passed, result.groups[0].set_aside[0].rule) == (True, "garbled")


def test_cut_answers_and_uncounted_text_show_beside_a_pass(judge):
    code = "\n```python\n" + "total = add(total, 1)\n" * 19 + "```"
    result = judge(lambda n, p: cut(CLEAN + code))
    assert (result.passed, result.settled) == (True, True)
    shown = list(wording.caveats(result).values())
    assert shown[0] == "20 cut short"
    assert shown[1].endswith("% of the text not counted")
    assert result.groups[0].left_out == pytest.approx(0.5, abs=0.05)


OFFER = "markers: {offer: {pattern: Shall I go on%s}}"
SHARE = "share: {marker: offer, max: 20%}"


@pytest.mark.parametrize(("tied", "cuts"), [("", 20), (", at: ending", 20), (", at: ending", 5)])
def test_a_habit_of_endings_is_unsettled_when_answers_were_cut(judge, tied, cuts):
    result = judge(lambda n, p: cut(CLEAN) if n < cuts else CLEAN, OFFER % tied, SHARE)
    assert (result.passed, result.settled) == (True, False)
    assert f"{cuts} of 20 answers were cut before their ending" in result.notes[0]
    assert judge(lambda n, p: CLEAN, OFFER % tied, SHARE).settled


def test_cut_answers_do_not_dilute_a_habit_of_endings(judge):
    offers = OFFER % ", at: ending"
    result = judge(lambda n, p: cut(CLEAN) if n < 17 else f"{CLEAN}Shall I go on?", offers, SHARE)
    assert (result.passed, result.checks[0].estimate) == (False, 1)


def sorted_out(drawn):
    numbers = {}
    answers = [
        Answer.of(
            numbers.setdefault(prompt, len(numbers)),
            Request((Message("user", prompt),)),
            Response(text, truncated=truncated),
            "prose",
        )
        for prompt, text, truncated in drawn
    ]
    return Evidence(answers, BUILT_IN["em_dash"], SuiteSettings())


@pytest.mark.parametrize(("prompts", "samples"), [(1, 40), (12, 2), (150, 8)])
def test_a_small_vocabulary_is_not_alike(prompts, samples):
    choose, words = random.Random(0).choices, CLEAN.split()[:10] + TOPICS.split()
    drawn = [
        (f"Q{n % prompts}", " ".join(choose(words, k=60)), False) for n in range(prompts * samples)
    ]
    assert sorted_out(drawn).set_aside == []


def real_chat_models():
    for name in ("gpt-5-mini", "claude-sonnet-4-5", "llama-4-maverick"):
        yield name, list(read_responses(study_file(f"slopscore_{name}.json")))[:100]
    yield "gpt-oss", list(read_responses(study_file("shaberi_ja_gpt-oss-20b_harmony.jsonl")))


def test_the_rules_fail_no_real_chat_model():
    for name, rows in real_chat_models():
        # As the gate would have them: whole, and cut at about 256 and 48 tokens.
        for length in (None, 1000, 200):
            drawn = [(r.prompt, r.answer[:length], bool(length)) for r in rows if r.answer]
            assert sorted_out(drawn).shortfall() is None, (name, length)
