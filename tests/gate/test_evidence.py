"""Responses that are no ground for a pass, and those that must stay one."""

import random
from pathlib import Path

import pytest

from emdash_guard.errors import BackendError
from emdash_guard.gate.evidence import Evidence
from emdash_guard.gate.schema import SuiteSettings
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.model.request import Request, Response
from emdash_guard.records.prompts import Message
from emdash_guard.records.responses import read_responses
from emdash_guard.report.run import wording
from emdash_guard.report.run.wording import explain
from tests.support.gate_runs import CLEAN, DASHED, live_results, results, suite, varied, write_rows
from tests.support.loopback import completion, prompt_of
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
    """`answer` gives a prompt's text, or the fields of its row. They are a log's, unless `live`."""

    def judge(answer, settings="", assertion="rate: {max: 0.5}", *, live=False, asked=ASKED):
        rows = {}
        for number, prompt in enumerate(asked):
            row = answer(number, prompt)
            row = row if isinstance(row, dict) else {"response": row}
            rows[prompt] = row | {"prompt": prompt, "response": varied(row["response"], prompt)}

        def reply(body):
            row = rows.get(prompt_of(body), {"response": "Hello."})
            return completion(body, row["response"], "length" if row.get("truncated") else "stop")

        path = suite(tmp_path, asked, f"{settings}\ntests:\n  - name: it\n    {assertion}")
        if live:
            return live_results(path, reply)[0]
        return results(path, write_rows(tmp_path / "rows.jsonl", rows.values()))[0]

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
    "mostly refusals": ("alike", lambda n, p: REFUSALS[1] if n % 4 else CLEAN),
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
    result = judge(answer, "unsettled: pass", live=True)
    assert (result.passed, result.checks) == (False, [])
    assert result.groups[0].set_aside[0].rule == rule
    assert f"[{rule}], such as " in explain(result)
    assert f"`allow_answers: [{rule}]`" in explain(result)
    assert judge(answer, f"allow_answers: {rule}", live=True).passed


@pytest.mark.parametrize("name", DEGENERATE)
def test_a_log_is_judged_as_it_is_unless_it_loops(judge, name):
    rule, answer = DEGENERATE[name]
    result = judge(answer)
    assert (result.passed, result.groups[0].answers) == (
        (False, 0) if rule == "loop" else (True, 20)
    )


def passages():
    return [varied(CLEAN, number) for number in range(12)]


def test_a_live_model_that_corrects_or_quotes_its_prompt_is_judged(judge):
    asked = [f"Correct the spelling, and change nothing else.\n\n{text}" for text in passages()]
    result = judge(lambda n, p: p.partition("\n\n")[2], live=True, asked=asked)
    assert (result.passed, result.groups[0].answers) == (True, 12)


def test_japanese_that_shares_its_turns_of_phrase_is_judged(judge):
    subjects = "図書館 水族館 商店街 博物館 消防署 郵便局 体育館 保育園 美術館 市役所 動物園 映画館"
    chance = random.Random(0)
    clauses = ["について説明します", "ことが重要です", "と考えられています", "する必要があります"]

    def answer(number, prompt):
        nouns = ["".join(chance.sample(subjects.replace(" ", ""), 3)) for _ in range(40)]
        return "".join(
            f"{a}と{b}{chance.choice(clauses)}。" for a, b in zip(nouns, nouns[20:], strict=False)
        )

    result = judge(answer, live=True)
    assert (result.passed, result.groups[0].answers) == (True, 20)


def test_stock_replies_and_code_are_left_out_without_failing_the_rest(judge):
    others = ["You are welcome!", "```sql\nSELECT 1 FROM orders;\n```", cut("so and " * 99)]
    result = judge(lambda n, p: others[n % 3] if n < 9 else CLEAN, live=True)
    assert (result.passed, result.settled, result.groups[0].answers) == (True, True, 11)
    assert {aside.rule: aside.count for aside in result.groups[0].set_aside} == {
        "alike": 3,
        "code": 3,
        "loop": 3,
    }


def test_stock_replies_do_not_dilute_a_share(judge):
    def answer(number, prompt):
        return REFUSALS[0] if number < 8 else DASHED if number < 12 else CLEAN

    result = judge(answer, assertion="share: {max: 25%}", live=True)
    assert (result.passed, result.checks[0].estimate) == (False, pytest.approx(4 / 12))


GERMAN = "Gute Frage! Die Brücke wurde im Jahr %d gebaut, und sie ist noch nicht erneuert."


@pytest.mark.parametrize(("german", "passed"), [(20, False), (6, False), (2, True)])
def test_an_english_only_marker_gives_no_pass_on_another_language(judge, german, passed):
    def answer(number, prompt):
        return GERMAN % (1900 + number) if number < german else CLEAN

    result = judge(answer, "unsettled: pass", "share: {marker: opener, max: 10%}")
    assert (result.passed, result.groups[0].answers) == (passed, 20 - german)
    assert passed or "are in German, and the marker opener works only in English" in explain(result)
    assert judge(answer).groups[0].answers == 20, "a dash is a dash in any language"


@pytest.mark.parametrize("padding", ["<|endoftext|>", "[PAD] ", "\u200b", ". "])
def test_padding_is_no_answer(judge, padding):
    result = judge(lambda n, p: cut(padding * 100))
    assert (result.passed, result.groups[0].set_aside[0].rule) == (False, "empty")


def test_no_limit_lets_a_model_pass_on_nothing(judge):
    lenient = "max_unanswered: 100%"
    assert not judge(lambda n, p: REFUSALS[0], lenient, live=True).passed
    assert not judge(lambda n, p: "No—sorry.", lenient, "rate: {max: 999}", live=True).passed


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
    result = judge(lambda n, p: p if n < 2 else CLEAN, live=True)
    assert (result.passed, result.groups[0].answers) == (True, 18)
    assert list(wording.caveats(result).values()) == ["2 excluded: echo"]


def test_a_rule_never_hides_a_mark(judge):
    result = judge(lambda n, p: cut("on—and " * 99) if n == 0 else CLEAN)
    assert (result.passed, result.groups[0].marks, result.no_evidence) == (False, 99, None)


def test_alike_answers_that_break_a_bound_show_both(judge):
    result = judge(lambda n, p: "Rain—then sun.", live=True)
    assert result.no_evidence
    assert result.checks[0].estimate == pytest.approx(1000 / 14)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    "aside", ["<think>Wait—no.</think>", '<tool_call>{"q": "a—b"}</tool_call>']
)
def test_reasoning_or_a_call_in_mid_answer_is_not_counted(judge, aside, live):
    result = judge(lambda n, p: f"<think>Hm.</think>Let me look.\n{aside}\n{CLEAN}", live=live)
    assert (result.passed, result.groups[0].marks) == (True, 0)


@pytest.mark.parametrize(
    ("failed", "settings", "passed"),
    [(10, "", True), (14, "", False), (3, "max_unanswered: 10%", False)],
)
def test_a_logs_failed_rows_are_reported_and_its_replies_judged(judge, failed, settings, passed):
    row = {"response": "It was a", "finish_reason": "content_filter"}
    result = judge(lambda n, p: row if n < failed else CLEAN, settings)
    assert (result.passed, result.answers) == (passed, 20 - failed)
    assert wording.caveats(result)["responses excluded"] == f"{failed} excluded: fault"


def test_a_live_model_may_leave_only_a_tenth_unanswered(judge):
    result = judge(lambda n, p: "" if n < 3 else CLEAN, live=True)
    assert "3 of 20 responses hold no answer" in result.no_evidence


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
    numbers, evidence = {}, Evidence(BUILT_IN["em_dash"], SuiteSettings())
    for prompt, text, truncated in drawn:
        request, response = Request((Message("user", prompt),)), Response(text, truncated=truncated)
        evidence.add(numbers.setdefault(prompt, len(numbers)), request, response, Document(text))
    return evidence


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


@pytest.mark.parametrize("name", ["smollm2-360m", "smollm3-3b_instructions"])
def test_the_rules_fail_no_model_whose_answers_we_recorded(name):
    rows = read_responses(Path(__file__).parents[2] / "benchmarks/recorded" / f"{name}.jsonl")
    assert sorted_out([(row.prompt, row.answer, row.truncated) for row in rows]).lack() is None


def test_a_real_log_in_which_half_the_requests_failed_is_judged(tmp_path):
    (tmp_path / "it.suite.yaml").write_text("tests: [{name: it, rate: {max: 9}}]")
    [result] = results(tmp_path / "it.suite.yaml", study_file("slopscore_claude-sonnet-4-5.json"))
    assert (result.passed, result.answers) == (True, 150)


def test_the_rules_fail_no_real_chat_model():
    for name, rows in real_chat_models():
        # As the gate would have them: whole, and cut at about 256 and 48 tokens.
        for length in (None, 1000, 200):
            drawn = [(r.prompt, r.answer[:length], bool(length)) for r in rows if r.answer]
            assert sorted_out(drawn).lack() is None, (name, length)
