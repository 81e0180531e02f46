"""Each kind of worse writing fails its own check, and another draw of the same writing does not."""

import random

import pytest
from wordfreq import top_n_list

from emdash_guard.harm.writing import AnswerSet, compare_habits, compare_writing
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.measuring.transcripts import Transcript
from tests.support.asking import ask

WORDS = [word for word in top_n_list("en", 900) if word.isalpha()]


def texts(seed, count=40):
    rng = random.Random(seed)

    def sentence():
        return f"The {' '.join(rng.choices(WORDS, k=rng.randint(5, 9)))} and the rest."

    return [" ".join(sentence() for _ in range(rng.randint(3, 6))) for _ in range(count)]


def answers(written, samples=1):
    asked = (ask(f"Question {at // samples}") for at in range(len(written)))
    pairs = zip(asked, written, strict=True)
    return AnswerSet([Transcript(request, text, [], {}, []) for request, text in pairs], samples)


def with_status(status, before, after, samples=1):
    checks = compare_writing("greedy", answers(before, samples), answers(after, samples))
    return {check.name for check in checks if check.status == status}


def in_half(change):
    return lambda at, text: change(text) if at % 2 else text


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        (lambda _, text: text[: len(text) * 2 // 3].rpartition(" ")[0], {"length"}),
        (lambda at, text: f"{text} {texts(9)[at]}", {"length"}),
        (lambda _, text: f"Here is what you should know about it. {text[39:]}", {"diversity"}),
        (in_half(lambda text: "and so on " * (len(text) // 10)), {"loops", "diversity"}),
        (in_half(lambda text: text.replace("rest", "tapestrey", 1)), {"broken words"}),
        (in_half(lambda _: ""), {"length", "unusable answers"}),
    ],
)
def test_worse_writing_fails_for_its_own_reason(change, failed):
    before = texts(0)
    assert with_status("fail", before, [change(*each) for each in enumerate(before)]) == failed


def test_another_draw_does_not_fail_and_the_same_answers_pass():
    assert not any(with_status("fail", texts(0), texts(seed)) for seed in range(1, 9))
    assert len(with_status("pass", texts(0), texts(0))) == 5


def test_few_prompts_show_nothing_however_many_samples_they_have():
    before = texts(0)
    assert not with_status("pass", before[:8], before[:8])
    halved = [text[: len(text) // 2] for text in before]
    assert "length" in with_status("not shown", before, halved, samples=8)


def test_words_of_another_language_are_not_called_broken():
    german = ["Die Katze sitzt auf der Fensterbank und schaut hinaus in den Garten."] * 20
    assert "broken words" not in with_status("pass", german, german)


def habits(before, after, removed=()):
    found = compare_habits("sampled", answers(before), answers(after), removed)
    return {habit.marker: (habit.change, habit.status) for habit in found}


def test_a_habit_that_only_moved_fails_and_a_small_rise_is_shown():
    dashed = [text.replace(" and the", "—the") for text in texts(0)]
    moved = habits(dashed, [t.replace("—", "; ") for t in dashed], [BUILT_IN["em_dash"]])
    assert (moved["em_dash"], moved["semicolon"]) == (("fell", "pass"), ("rose", "fail"))
    mostly_gone = [t.replace("—", "; ", 1).replace("—", " and ") for t in dashed]
    assert habits(dashed, mostly_gone, [BUILT_IN["em_dash"]])["semicolon"] == ("rose", "pass")
    assert habits(texts(0), dashed)["em_dash"] == ("rose", "fail")


def test_shorter_answers_are_not_credited_with_a_habit_that_fell():
    dashed = [text.replace(" and the", "—the") for text in texts(0)]
    assert habits(dashed, [text.partition(".")[0] for text in dashed])["em_dash"] == (None, "pass")
