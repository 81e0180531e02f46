"""Screens of a saved inspection, which are the same on every machine.

After a change to the look, run with EMDASH_UPDATE_SNAPSHOTS=1 and view the files that changed.
"""

import os
import random
import re
from pathlib import Path

import pytest
from emdash_tui.dialogs import screen_svg
from emdash_tui.widgets.response import Wrapping
from rich.cells import cell_len

from tests.support.inspecting import piloted, running

SNAPSHOTS = Path(__file__).with_name("snapshots")
SCREENS = {
    "80x24-dark": ((80, 24), ["U", "shift+tab"]),
    "80x24-light-lit": ((80, 24), ["d", "j", "l"]),
    "80x24-instructions": ((80, 24), ["i", "shift+tab"]),
    "80x24-help": ((80, 24), ["question_mark"]),
    "160x44-dark": ((160, 44), []),
    "160x44-light": ((160, 44), ["d", "shift+tab"]),
}


@pytest.mark.parametrize("name", SCREENS)
@piloted
async def test_snapshot(name, saved, tmp_path, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    size, keys = SCREENS[name]
    async with running(None, saved, size=size) as ui:
        await ui.press(*keys)
        svg = re.sub(r"terminal-\d+", "terminal", screen_svg(ui.app))
    if os.environ.get("EMDASH_UPDATE_SNAPSHOTS"):
        (SNAPSHOTS / f"{name}.svg").write_text(svg, encoding="utf-8")
    (found := tmp_path / f"{name}.svg").write_text(svg, encoding="utf-8")
    same = svg == (SNAPSHOTS / f"{name}.svg").read_text(encoding="utf-8")
    assert same, f"The screen is now {found}"


@piloted
async def test_without_the_model_the_palette_works_and_regenerating_says_why_not(saved):
    async with running(None, saved) as ui:
        await ui.press("ctrl+p")
        ui.app.focused.value = "Restore every neuron"
        await ui.until(lambda: "Key: U" in ui.screen and "Key: n" not in ui.screen)
        await ui.press("enter")
        await ui.until(lambda: not ui.inspection.edits.edit.clamps)
        await ui.press("r")
        assert "--model" in ui.messages
        for size in ((20, 6), (200, 60)):
            await ui.pilot.resize_terminal(*size)
            await ui.press("down", "pageup")
        await ui.pilot.click("Trace", offset=(9, 2))
        assert ui.view.position == 0


@pytest.mark.parametrize("width", [9, 20, 76])
def test_wrapping_keeps_every_token_in_sight_however_they_arrive(saved, width):
    words = [" the", "ing", ",", " ", "猫", "", "\n", ".\n\n", "—", "x" * 30, "\t"]
    model, choose = saved.passage.tokens[0], random.Random(width).choice
    tokens = [model.model_copy(update={"text": choose(words)}) for _ in range(400)] + [model]
    whole, streamed = Wrapping(tokens, width), Wrapping(arrived := [], width)
    whole.catch_up()
    for token in tokens:
        arrived.append(token)
        streamed.catch_up()
    assert streamed.lines == whole.lines
    texts = ["".join(piece.text for piece in line) for line in whole.lines]
    assert max(map(cell_len, texts)) <= width
    assert re.sub(r"[\s↵]", "", "".join(texts)) == re.sub(
        r"\s", "", "".join(t.text for t in tokens)
    )
    for position in range(len(tokens)):
        assert any(position in piece.tokens for piece in whole.lines[whole.line_of(position)])
