import pytest

from emdash_guard.markers import dashes
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document


def count(text, marker, counting="prose"):
    return Document(text, counting).count(BUILT_IN[marker])


@pytest.mark.parametrize(
    ("text", "marker"),
    [
        *[(text, "en_dash") for text in ("from 1990–", "9:00–", "$5–$", "$1500–$2,000")],
        *[(text, "double_hyphen") for text in ("git push --", "use (--", "a\n> --")],
    ],
)
def test_an_unfinished_range_or_flag_is_a_mark_only_when_counting_literally(text, marker):
    assert count(text, marker) == count(text, "dash") == len(dashes.any_prose_dashes(text)) == 0
    assert count(text, marker, "literal") == count(text, "any_dash", "literal") == 1


@pytest.mark.parametrize(
    "text", ["wait–", "1990 –", "1990—", "1990––", "1990–\nnext", "wait--", "a ---", "a --\nb"]
)
def test_any_other_dash_at_the_end_is_a_mark(text):
    assert len(dashes.any_prose_dashes(text)) == 1


@pytest.mark.parametrize(
    "text",
    [
        "Undo it with git checkout -- notes",
        "Try git log -p HEAD~2 -- docs and read on.",
        "Run yarn run build -- verbose, or kubectl exec -it web -- bash.",
        "Then make test -- --watch keeps going, and rm -f -- old deletes it.",
        "The margin is price - cost.",
        "Work out total revenue - total expenses to see.",
        "It returns end_time - start_time",
    ],
)
def test_the_end_of_a_commands_options_and_a_subtraction_in_words_are_no_marks(text):
    assert count(text, "any_dash") == 0


@pytest.mark.parametrize(
    "text",
    [
        "I use git daily -- it never fails.",
        "The git log is long -- read it anyway.",
        "The cargo -- all of it, sank.",
        "Revenue - income from sales",
        "Mind the price - it may rise.",
        "It came at a cost - value was lost.",
    ],
)
def test_a_break_near_a_command_or_a_quantity_is_still_a_mark(text):
    assert count(text, "any_dash") == 1
