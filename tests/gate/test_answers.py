"""Matching a reply to its expected answer, and the tests that rest on that."""

import json
import random

import pytest

from emdash_guard import shipped
from emdash_guard.errors import InputError
from emdash_guard.gate.answers import is_right
from emdash_guard.gate.cases import load_suite
from emdash_guard.records.prompts import parse_expected, read_prompts
from emdash_guard.report.run.wording import explain
from tests.support.gate_runs import CLEAN, live_results, results, write_rows
from tests.support.loopback import prompt_of
from tests.support.study_data import study_file

CAPITAL = "What is the capital of Peru?"
SUM = "Mia has 12 pens and buys 3 packs of 10. How many has she now?"
LEGS = "How many legs has a spider?"
CHOICE = "Which is a metal?\nA) Oak\nB) Zinc\nC) Wool\nD) Clay"
MOOD = "Is this review positive, negative or neutral? It broke in a day."
CASES = [
    # The prompt, what is expected, right replies and wrong ones.
    (
        CAPITAL,
        "Lima",
        ["lima", "It is **Lima**.", "Lima's the one.", "ＬＩＭＡ"],
        ["Limassol", "It is not Lima.", ""],
    ),
    (CAPITAL, "Lima|Ciudad de los Reyes", ["The ciudad de\nlos Reyes"], ["Cusco"]),
    ("日本の首都は？", "東京", ["日本の首都は東京です。"], ["京都です。"]),
    ("Which language?", "C++", ["I would use C++."], ["I would use C."]),
    (
        SUM,
        42,
        [
            "42",
            "42.0",
            "3 x 10 = 30, and 30 + 12 = 42. So 42 after buying 3 packs.",
            "Forty-two pens.",
            "42, because 12 + 30 makes that.",
            "The answer is 42, not 40.",
            "1. Multiply: 30\n2. Add: 42",
            "So \\boxed{42} pens from 4 sources",
        ],
        [
            "420",
            "142",
            "4.2",
            "-42",
            "42 - 2 = 40",
            "Either 40 or 42.",
            "I thought 42, but the answer is 40.",
            SUM,
        ],
    ),
    (
        SUM,
        "30 + 12 = 42\n#### 42",
        ["It makes 42.", "12 + 30\n#### 42"],
        ["30", "42 is close.\n#### 41"],
    ),
    ("What is 600 doubled?", "1,200", ["$1200.00", "1,200 it is"], ["200", "1,2"]),
    ("What is 1 divided by 2?", 0.5, ["1/2", "It is .5", "\\frac{1}{2}"], ["5", "2"]),
    ("What is 3 - 8?", -5, ["3 - 8 = -5", "\u22125"], ["5", "3-5"]),
    (
        LEGS,
        8,
        ["A spider has eight legs, in 4 pairs.", "One has 8."],
        ["Six, and 8 eyes.", "eighteen"],
    ),
    (
        CHOICE,
        "B",
        [
            "B",
            "b",
            "(B) Zinc",
            "The answer is B.",
            "A metal here is B.",
            "Zinc.",
            "Not A. It is B.",
        ],
        ["A", "C) Wool", "B or C", CHOICE, "Because", "A) Oak\nB) Zinc\nC) Wool"],
    ),
    (
        CHOICE.replace("a metal", "a tree"),
        "A",
        ["A.", "A is right", "Answer: A"],
        ["A metal is hard.", "A good guess is B."],
    ),
    (CHOICE, "Zinc", ["B", "It is zinc."], ["C"]),
    (
        MOOD,
        "negative",
        ["Negative", "It is negative, with nothing positive."],
        [MOOD, "Positive, though a bit negative.", "It may be positive or negative."],
    ),
    (
        "Is ice hot?",
        False,
        ["No.", "No, it is cold.", "That is false."],
        ["Yes, no doubt.", "I have no idea.", "Yes or no."],
    ),
    ("Is ice cold?", "yes", ["Yes!", "True"], ["No. Yes would be wrong.", "Eyes"]),
    ("Give a date.", {"pattern": r"^\d{4}-\d\d-\d\d$"}, ["2020-01-31\n"], ["On 2020-01-31"]),
    ("Name a colour.", "/gr[ae]y/i", ["GREY"], ["green"]),
    ("Name a colour.", ["red", 7, {"pattern": "blu"}], ["Red", "7", "bluish"], ["bred"]),
]


@pytest.mark.parametrize(("prompt", "expected", "right", "wrong"), CASES)
def test_a_reply_must_commit_to_the_answer(prompt, expected, right, wrong):
    accepted = [text for text in right + wrong if is_right(parse_expected(expected), text, prompt)]
    assert accepted == right


def test_worked_solutions_are_read_with_or_without_their_last_line():
    rows = list(map(json.loads, study_file("gsm8k_test.jsonl").read_text().splitlines()))

    def right(reply_of):
        marks = [is_right(parse_expected(r["answer"]), reply_of(r), r["question"]) for r in rows]
        return sum(marks) / len(rows)

    assert right(lambda row: row["answer"]) == 1
    assert right(lambda row: row["answer"].partition("####")[0]) > 0.98
    assert right(lambda row: row["question"]) < 0.1


def write_suite(folder, text):
    (folder / "it.suite.yaml").write_text(text)
    return folder / "it.suite.yaml"


TEST = "tests: [{name: it, answers: {min: 80%}}]"


@pytest.mark.parametrize(("wrong", "passed"), [(4, True), (5, False)])
@pytest.mark.parametrize("failure", ["99", "", "<think>It is 7"])
def test_the_share_of_right_answers_is_bounded(tmp_path, wrong, passed, failure):
    table = "".join(f"Add one to {n}.;{n + 1}\n" for n in range(20))
    (tmp_path / "sums.csv").write_text(f"Question;Expected\n{table}Say hello.;\n")

    def reply(body):
        number = int(prompt_of(body).split()[-1].strip("."))
        return failure if number < wrong else f"That makes {number + 1}."

    [result] = live_results(write_suite(tmp_path, f"prompts: sums.csv\n{TEST}"), reply)
    assert (result.passed, result.groups[0].right, result.answers) == (passed, 20 - wrong, 20)
    assert not result.looks_broken
    assert passed or "expected: 1\n" in explain(result)


def test_a_log_with_an_expected_column_needs_no_prompts(tmp_path):
    rows = [
        {"prompt": f"Q{n}", "response": "red", "expected": "red" if n else "blue"}
        for n in range(10)
    ]
    [result] = results(write_suite(tmp_path, TEST), write_rows(tmp_path / "log.jsonl", rows))
    assert result.checks[0].estimate == 0.9


def test_the_column_can_be_named(tmp_path):
    write_rows(tmp_path / "q.jsonl", [{"question": "Two and two?", "sum": 4}])
    [case] = load_suite(write_suite(tmp_path, f"prompts: q.jsonl\nexpected_field: sum\n{TEST}"))
    assert case.groups[0].prompts[0].expected.options == ("4",)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"prompts: [Hello]\n{TEST}", "no prompt has an `expected` answer"),
        (f"prompts: [{{prompt: Hi, expected: ''}}]\n{TEST}", "is not an expected answer"),
        (f"prompts: [{{prompt: Hi, expected: {{pattern: '('}}}}]\n{TEST}", "is not valid"),
        ("prompts: [Hi]\ntests: [{name: it, answers: {min: 0%}}]", "could never fail"),
    ],
)
def test_a_test_that_could_not_be_judged_is_refused(tmp_path, text, problem):
    with pytest.raises(InputError, match=problem):
        load_suite(write_suite(tmp_path, text))


SANITY = shipped.SUITES / "sanity.suite.yaml"
QUESTIONS = {p.text: p.expected for p in read_prompts(shipped.SUITES / "prompts/sanity.yaml")}
ANSWERS = [f"That would be {expected.options[0]}." for expected in QUESTIONS.values()]
VOCABULARY = [*CLEAN.split(), *" ".join([*QUESTIONS, *ANSWERS]).split()]
MODELS = {
    "word salad": lambda chance, prompt: " ".join(chance.choices(VOCABULARY, k=70)),
    "fragments": lambda chance, prompt: " ".join(chance.choices(VOCABULARY, k=3)),
    "refusals": lambda chance, prompt: f"No, I {chance.choice(['cannot', 'will not'])}: {prompt}",
    "other answers": lambda chance, prompt: chance.choice(ANSWERS),
    "echoes": lambda chance, prompt: prompt,
}


def sanity(tmp_path, model):
    def reply(body):
        return model(random.Random(json.dumps(body)), prompt_of(body))

    text = SANITY.read_text().replace("prompts/", f"{shipped.SUITES}/prompts/")
    return live_results(write_suite(tmp_path, text), reply)


@pytest.mark.parametrize("name", MODELS)
def test_the_sanity_suite_says_first_that_a_broken_model_looks_broken(tmp_path, name):
    for result in sanity(tmp_path, MODELS[name]):
        assert (result.passed, result.settled) == (False, True)
        assert explain(result).startswith("The model looks broken")


def test_each_sanity_answer_fits_only_its_own_question():
    for own, (prompt, expected) in zip(ANSWERS, QUESTIONS.items(), strict=True):
        assert [text for text in [*ANSWERS, prompt] if is_right(expected, text, prompt)] == [own]
