import pytest

from emdash_guard.report.blocks import Passage
from emdash_guard.report.differences import side_by_side

START = "The rain did not stop that night"
ONE = "we sat by the fire and told each other the old stories of the sea."
OTHER = "although nobody in the village had expected it to, given the season of the year."


def marked(before, after):
    passages = [
        Passage("", "", text, [(at, at + 1) for at, sign in enumerate(text) if sign == "—"])
        for text in (before, after)
    ]
    pair = side_by_side(*passages)
    brackets = {"": "{}", "mark": "<{}>", "change": "[{}]"}
    sides = pair.first, pair.second
    return *("".join(brackets[k].format(t) for t, k in s.pieces()) for s in sides), pair.note


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f"{START}<—>{ONE}", f"{START}[, so] {ONE}"),
        (f"{START}<—>[and] {ONE} [Yes].", f"{START}[;] {ONE} [No]."),
        (f"{START}<—>{ONE}", f"{START}[] {ONE}"),
        ("雨はやまなかった<—>私たちは待った", "雨はやまなかった[、]私たちは待った"),
        ("[Paris]", "[Rome]"),
        (f"Yes, so {START}", f"[So be it, they said.] Yes, so {START}"),
    ],
)
def test_only_what_changed_is_marked(before, after):
    texts = (text.translate(dict.fromkeys(map(ord, "[]<>"))) for text in (before, after))
    assert marked(*texts) == (before, after, "")


def test_answers_that_part_for_good_are_marked_only_where_they_part():
    before, after, note = marked(f"{START}—{ONE} And—so on.", f"{START}, {OTHER}")
    assert before == f"{START}<—>[we]{ONE[2:]} And<—>so on."
    assert after == f"{START}[, although]{OTHER[8:]}"
    assert "go different ways" in note


def test_unlike_and_equal_answers_say_so():
    assert marked(ONE, OTHER)[:2] == (ONE, OTHER)
    assert "from the start" in marked(ONE, OTHER)[2]
    assert marked(ONE, ONE) == (ONE, ONE, "The two answers are the same.")


def test_a_long_answer_that_loops_is_compared_to_its_end():
    before, after, note = marked("so—on " * 600, "so, on " * 600)
    assert (before.count("<—>"), after.count("[,]"), note) == (600, 600, "")
