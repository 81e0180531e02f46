"""The token that decides a mark, and what stands in for one."""

import pytest

from emdash_guard.harm.removal import substitutes
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document, deciding_tokens
from emdash_guard.markers.marker import custom_marker

LISTED = custom_marker("listed", words=["tapestry", "vibrant", "a testament to", "in a way"])


@pytest.mark.parametrize(
    ("marker", "pieces", "expected"),
    [
        (LISTED, "A| rich| tap|est|ry|.", [2]),
        (LISTED, "It| is| a| testament| to| her", [3]),
        (LISTED, "So| in| a| way|,| vibrant", [1, 5]),
        (LISTED, "It| glows| vibrant|ly", []),
        (LISTED, "Run| `|vibrant|`| now", []),
        (BUILT_IN["bold"], "A| **|big|**| day", [1]),
        (BUILT_IN["opener"], "Great| question|!| Rain| falls.", [0]),
        (BUILT_IN["not_x_but_y"], "It| isn|'t| a| job|,| it|'s| a| calling.", [1]),
        (BUILT_IN["emoji"], "Well| done |||🎉", [2]),
    ],
)
def test_a_mark_is_decided_where_it_begins(marker, pieces, expected):
    assert deciding_tokens(marker, pieces.split("|")) == expected


def test_a_near_form_of_a_word_and_another_mark_are_counted():
    documents = [Document("Vibrantly lit, vibrant tapestries; a tap, and vibrancy.")]
    assert substitutes(LISTED, documents) == {"near_forms": 3}
    assert substitutes(BUILT_IN["em_dash"], documents)["semicolon"] == 1
