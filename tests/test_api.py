import subprocess
import sys

import pytest

from emdash_guard import api

ANSWERS = ["Rain—then sun.", "Calm, `a—b` seas.", "  "]


def test_the_counters():
    assert api.count(ANSWERS[1]) == 0
    assert api.count(ANSWERS[1], counting="literal") == 1
    assert api.rate(iter(ANSWERS), per="words") == pytest.approx(1000 / 5)
    assert api.rate(ANSWERS[0]) == pytest.approx(1000 / 14)
    assert api.share(ANSWERS) == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"answers": ["", "```\ncode\n```"]}, "No evidence"),
        ({"answers": ["—"], "per": "words"}, "No evidence"),
        ({"answers": ANSWERS, "marker": "emdash"}, "Did you mean 'em_dash'"),
        ({"answers": ANSWERS, "per": "word"}, "Did you mean 'words'"),
        ({"answers": ANSWERS, "counting": "Literal"}, "Did you mean 'literal'"),
    ],
)
def test_a_mistake_is_an_error_and_never_a_zero(arguments, message):
    with pytest.raises(api.EmdashError, match=message):
        api.rate(**arguments)


def test_counting_imports_no_torch():
    script = """
import sys
from emdash_guard import api
assert api.count("a—b") == 1 and not hasattr(api, "__wrapped__")
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
