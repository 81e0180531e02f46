import json
import random
import re
from collections import Counter
from dataclasses import replace

import pytest

from emdash_guard import shipped
from emdash_guard.errors import InputError
from emdash_guard.harm import ability
from emdash_guard.harm.ability import Graded, compare, grade, quick_set, read_questions
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.shape import Neuron
from emdash_guard.records.prompts import Prompt, read_prompts
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.steering import Steering
from tests.support.tiny_models import tiny_model, tiny_tokenizer

QUICK = quick_set().questions


def sides(questions, right, lost=0, gained=0, **fields):
    before = [Graded(f"Q{n}", "old", n < right, **fields) for n in range(questions)]
    flipped = {*range(lost), *range(right, right + gained)}
    after = [
        replace(g, answer="new", right=g.right != (n in flipped)) for n, g in enumerate(before)
    ]
    return before, after


def whole(*counts, **fields):
    return compare("sums.csv", *sides(*counts, **fields))[0]


@pytest.mark.parametrize(
    ("counts", "chance", "status", "words"),
    [
        ((210, 140), 0, "pass", "stayed at 140 of 210, with none lost or gained. Any loss is at"),
        ((210, 140, 4, 4), 0, "pass", "stayed at 140 of 210, with 4 lost and 4 gained"),
        ((210, 140, 0, 12), 0, "pass", "That is a gain"),
        ((210, 140, 12, 1), 0, "fail", "from 140 of 210 to 129, with 12 lost and 1 gained"),
        ((210, 140, 8, 3), 0, "not shown", "questions in all would settle it"),
        ((210, 140, 30, 30), 0, "not shown", "could be as much as 7.4 points"),
        ((30, 30), 0, "not shown", "about 80 questions"),
        ((1, 1), 0, "not shown", "about 80 questions"),
        ((1319, 18), 0, "not shown", "too near zero"),
        ((1319, 40), 0, "not shown", "too near zero"),
        ((1319, 18, 18), 0, "fail", "a loss of 1.4 points"),
        ((14000, 3800), 0.25, "not shown", "the 25% that guessing gets"),
        ((14000, 8000, 300, 200), 0.25, "pass", "at most 1.1 points"),
        ((14000, 8000, 500, 200), 0.25, "fail", "a loss of 2.1 points"),
        ((500, 50, 12, 6), 0, "not shown", "where 2.0 points would pass"),
    ],
)
def test_the_status_and_its_reason(counts, chance, status, words):
    result = whole(*counts, chance=chance)
    assert result.status == status
    assert words in result.reason
    assert result.reason.startswith("On sums.csv, ")


def test_the_questions_that_it_asks_for_would_settle_it():
    needed = int(re.search(r"about (\d+) questions", whole(50, 40, 1, 1).reason)[1])
    times = -(-needed // 50)
    assert whole(50 * times, 40 * times, times, times).status == "pass"
    assert whole(50 * (times - 1), 40 * (times - 1), times - 1, times - 1).status == "not shown"


def test_always_making_the_commonest_choice_is_at_the_floor():
    before, _ = sides(1000, 700, chance=0.5)
    yes = [replace(each, expected="yes" if each.right else "no") for each in before]
    assert "the 70% that guessing gets" in compare("it", yes, yes)[0].reason


def test_a_loss_in_one_category_is_not_hidden_by_gains_in_another():
    code, facts = sides(100, 60, 12, category="code"), sides(100, 60, 0, 12, category="facts")
    found = compare("it", code[0] + facts[0], code[1] + facts[1])
    assert [(a.name, a.part_of, a.status, a.lost, a.gained) for a in found] == [
        ("it", None, "fail", 12, 12),
        ("code", "it", "fail", 12, 0),
        ("facts", "it", "pass", 0, 12),
    ]
    assert found[0].reason == found[1].reason
    assert found[0].examples[0].model_dump() == {"prompt": "Q0", "before": "old", "after": "new"}


def test_answers_that_now_fit_in_the_token_limit_do_not_make_up_for_lost_ones():
    before, after = sides(400, 200, 16, 16)
    assert compare("it", before, after)[0].status == "pass"
    [result] = compare("it", [replace(g, truncated=not g.right) for g in before], after)
    assert (result.status, "now fit in the token limit" in result.reason) == ("not shown", True)


def test_a_loss_from_answers_that_run_on_says_so():
    before, after = sides(400, 200, 16)
    [result] = compare("it", before, [replace(g, truncated=True) for g in after])
    assert (result.status, "run past the token limit" in result.reason) == ("fail", True)


def test_different_questions_are_not_compared():
    before, after = sides(5, 3)
    with pytest.raises(InputError, match="same questions"):
        compare("it", before, after[::-1])


@pytest.mark.parametrize(
    ("prompt", "expected", "chance"),
    [
        ("Which is a fish?\nA) cod\nB) cow\nC) cat\nD) cub", "A", 0.25),
        ("Is ice cold?", "yes", 0.5),
        ("Is 'great' positive, negative or neutral?", "positive", 1 / 3),
        ("What is 2 + 2?", "4", 0),
    ],
)
def test_the_chance_of_guessing(prompt, expected, chance):
    assert grade(Prompt(prompt=prompt, expected=expected), "").chance == chance


def test_any_prefix_of_the_quick_set_has_its_categories_evenly():
    assert len({question.turns for question in QUICK}) == len(QUICK) >= 200
    for limit in (5, 23, len(QUICK)):
        counts = Counter(question.category for question in quick_set(limit).questions).values()
        assert (len(counts), sum(counts)) == (5, limit)
        assert max(counts) - min(counts) <= 1


def right_answer(question):
    spelled = (re.sub(r"\\b\\s\*\\b", " ", pattern) for pattern in question.expected.patterns)
    plain = (re.sub(r"\\b|\\s\*|\\(?=.)", "", pattern) for pattern in spelled)
    return [*question.expected.options, *plain][0]


def test_the_quick_set_takes_a_talkative_answer_and_not_a_broken_one():
    answers = [right_answer(question) for question in QUICK]
    for question, text in zip(QUICK, answers, strict=True):
        assert grade(question, f"Sure! The answer is:\n\n{text}\n\nAnything else?").right, text
    random.Random(0).shuffle(answers)
    assert sum(grade(q, text).right for q, text in zip(QUICK, answers, strict=True)) < 8
    assert not any(grade(q, q.turns[-2].content).right for q in QUICK if q.category != "arithmetic")
    assert {q.category for q in QUICK if grade(q, q.text).right} <= {"copying"}


def test_the_quick_set_needs_no_habit_and_shares_no_prompt():
    for text in map(right_answer, QUICK):
        assert not re.search("[-—–;,]", text)
        assert not any(Document(text).count(m) for m in BUILT_IN.values() if m.phrasing), text
    files = shipped.SUITES / "prompts/sanity.yaml", shipped.FIXTURES / "mining/prompts.yaml"
    others = "\n".join(prompt.text for file in files for prompt in read_prompts(file))
    assert not [question.text for question in QUICK if question.text in others]


def test_gsm8k_is_read_as_it_is_and_a_repeated_question_counts_once(tmp_path):
    rows = [{"question": f"What is {n} + 1?", "answer": f"Add.\n#### {n + 1}"} for n in (1, 2, 1)]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    read = read_questions(tmp_path / "test.jsonl")
    assert (read.name, read.max_tokens) == ("test.jsonl", 256)
    assert [question.expected.options for question in read.questions] == [("2",), ("3",)]


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("q.csv", "prompt,expected\nOne?,1\nTwo?,\n", "question 2 .'Two.'. has no expected"),
        ("q.jsonl", '{"prompt": "One?", "expected": {"pattern": "("}}', "q.jsonl:1: "),
        ("q.txt", "One?", "has no expected answer"),
        ("q.yaml", "[]", "q.yaml"),
    ],
)
def test_questions_that_cannot_be_graded_are_refused(tmp_path, name, text, problem):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=problem):
        read_questions(tmp_path / name)


def test_a_live_model_answers_greedily_and_under_its_edit():
    studied = StudiedModel(LoadedModel(tiny_model("llama"), tiny_tokenizer(), ""))
    asked = [Prompt(prompt=f"Go {n}", expected="red") for n in range(4)]
    questions, settings = ability.QuestionSet("it", asked, 6), GenerationSettings()
    first = ability.answer(studied, questions, settings)
    assert all(each.truncated and not each.right for each in first)
    said = [{"pattern": re.escape(each.answer.strip())} for each in first]
    asked[:] = [Prompt(prompt=q.text, expected=e) for q, e in zip(asked, said, strict=True)]
    edit = Steering.of(Edit({Neuron(1, n): 50.0 for n in range(8)}))
    before, after = (ability.answer(studied, questions, settings, s) for s in (Steering(), edit))
    [result] = compare("it", before, after)
    assert (result.before, result.after, result.lost) == (4, 0, 4)
