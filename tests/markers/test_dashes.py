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
