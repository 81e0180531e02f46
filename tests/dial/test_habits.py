"""A habit's probability, on distributions that are simple enough to work out by hand."""

import pytest
import torch

from emdash_guard.dial.habits import CANDIDATES, NextTokens, habit_readings
from emdash_guard.dial.inspection import Token
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.steering.vocabulary import Vocabulary

END = b""
FILLERS = [f" w{number}".encode() for number in range(CANDIDATES)]


def readings(habit, steps):
    """Each step is the written token with its probability, then any others with theirs."""
    steps = [{t if isinstance(t, bytes) else t.encode(): p for t, p in s.items()} for s in steps]
    spellings = tuple(dict.fromkeys([*FILLERS, *(token for step in steps for token in step)]))
    vocabulary, marker = Vocabulary(spellings, {}), BUILT_IN[habit]
    marks = {habit: torch.tensor(vocabulary.whole_marks(marker)).long()}
    tokens, rows, pending = [], [], b""
    for step in steps:
        written, filler = next(iter(step)), (1 - sum(step.values())) / len(FILLERS)
        row = torch.tensor([step.get(one, filler * (one in FILLERS)) for one in spellings])
        text = (pending + written).decode(errors="ignore")
        pending = b"" if text else pending + written
        phase = "answer" if written else "markup"
        tokens.append(Token.model_construct(id=spellings.index(written), text=text, phase=phase))
        rows.append(NextTokens.of(row, tokens[-1].id, marks))
    return [found[habit] for found in habit_readings([marker], vocabulary, tokens, rows, rows)]


@pytest.mark.parametrize(
    ("habit", "steps", "expected", "marks"),
    [
        # The second dash is not among the likeliest tokens, and counts all the same.
        ("em_dash", [{"Rain": 1}, {",": 0.5, "—": 0.2, " —": 0.001}], [0, 0.201], ""),
        ("em_dash", [{"Rain": 1}, {END: 0.6, "—": 0.4}], [0, 0.4], ""),
        ("em_dash", [{"Rain": 1}, {b"\xe2\x80": 0.5}, {b"\x94": 0.8}], [0, 0.4, 0.8], ".Mm"),
        ("em_dash", [{"```python\n" + "x = f(1)\n" * 99: 1}, {"y": 0.5, "—": 0.5}], [0, 0], ""),
        ("stock_words", [{" tap": 0.2, " realm": 0.1}, {"estry": 0.5}], [0.2, 0.5], "Mm"),
        ("stock_words", [{" vital": 0.4}, {"ity": 0.9}], [0, 0], ""),
        (
            "stock_phrases",
            [{"So": 1}, {" fraught": 0.4}, {" with": 0.5}, {" it": 0.5}],
            [0, 0.2, 0.5, 0],
            ".Mm",
        ),
        ("stock_phrases", [{" fraught": 0.4}, {".": 0.3, " with": 0.6}], [0, 0.6], ""),
        (
            "opener",
            [{"No": 0.5, "Sure": 0.3}, {". ": 1}, {"No": 0.5, "Sure": 0.3}],
            [0.3, 0, 0],
            "",
        ),
        ("stock_transition", [{"Hi. ": 1}, {"Moreover": 0.4}, {",": 0.5}], [0, 0.2, 0.5], ".M"),
        ("bold", [{"A": 1}, {" **": 0.3}, {"tip": 0.1}, {"**": 0.9}], [0, 0.3, 0, 0], ".Mmm"),
        ("bold", [{"A": 1}, {" tip": 0.5, " **": 0.3}], [0, 0.3], ""),
        ("bullet", [{"A\n": 1}, {"B": 0.5, "-": 0.25}, {"C": 0.5, "-": 0.25}], [0, 0.25, 0], ""),
    ],
)
def test_the_probability_and_the_marks_at_each_token(habit, steps, expected, marks):
    """In `marks`, M starts a mark and m goes on with it."""
    found = readings(habit, steps)
    assert [one.base for one in found] == pytest.approx(expected, abs=1e-5)
    drawn = "".join("M" if one.marks else "m" if one.in_mark else "." for one in found)
    assert drawn.rstrip(".") == marks
