import subprocess
import sys

import pytest

from emdash_guard import api

ANSWERS = ["Rain—then sun.", "Calm, `a—b` seas.", "  "]
GERMAN = "Tolle Frage! Das Wasser kocht, und dann schaltet sich das Gerät von selbst ab."


def test_the_counters():
    assert api.count(ANSWERS[1]) == 0
    assert api.count(ANSWERS[1], counting="literal") == 1
    assert api.rate(iter(ANSWERS), per="words") == pytest.approx(1000 / 5)
    assert api.rate(ANSWERS[0]) == pytest.approx(1000 / 14)
    assert api.share(ANSWERS) == 0.5


def test_an_english_only_marker_is_measured_on_the_english_answers():
    assert api.share(["Great question! It boils and then it stops.", GERMAN], "opener") == 1


def test_a_teams_markers_file(tmp_path):
    path, texts = tmp_path / "house.yaml", ["We delved—and delve.", "We dig."]
    path.write_text("markers:\n  digging: {words: [delve], inflect: true}\n  emoji: {words: [dig]}")
    for markers in (path, str(path), [path], api.read_markers(str(path))):
        assert api.count(texts[0], "digging", markers=markers) == 2
        assert api.rate(texts, "digging", "words", markers=markers) == pytest.approx(2000 / 6)
        assert api.share(texts, "em_dash", markers=markers) == 0.5
        assert api.count(texts[1], "emoji", markers=markers) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"answers": ["", "```\ncode\n```"]}, "No evidence"),
        ({"answers": [GERMAN, "Gerne!"], "marker": "opener"}, "English only.* in German"),
        ({"answers": ["Rainâ€”then sun.", "Calm."]}, "1 of 2 answers are garbled"),
        ({"answers": ["—"], "per": "words"}, "No evidence"),
        ({"answers": ANSWERS, "marker": "emdash"}, "Did you mean 'em_dash'"),
        ({"answers": ANSWERS, "markers": "absent.yaml"}, "no such file"),
        ({"answers": ANSWERS, "markers": {"x": {"words": ["y"]}}}, "takes a markers file"),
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
