"""The app, driven by its keys, on real models."""

import json
import threading
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from emdash_tui.formatting import figure, percent
from peft import LoraConfig
from textual import events

from emdash_guard.dial import opening
from emdash_guard.dial.inspection import InspectOptions
from emdash_guard.dial.inspector import TokenStreamer
from emdash_guard.dial.opening import open_path
from emdash_guard.measuring.studied_model import load_studied_model
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.steering.circuit import load_circuit, require_steerable
from emdash_guard.steering.edit import Edit
from tests.support import gate_runs
from tests.support.inspecting import (
    assert_readings_are_the_models,
    piloted,
    running,
    save_any_adapter,
)


@pytest.fixture(scope="module")
def studied(tiny):
    return load_studied_model(find_checkpoint(tiny.model))


@piloted
async def test_on_the_demo_a_dash_is_found_explained_and_stopped():
    circuit = load_circuit("demo")
    prompt = "Give me a punchy slogan for a night train."
    async with running(InspectOptions("demo", circuit, max_tokens=24), size=(160, 44)) as ui:
        demo = ui.app.session._inspector._studied
        await ui.enter(prompt)
        assert_readings_are_the_models(demo, circuit, ui.inspection.passage)
        assert "—" in ui.inspection.passage.text
        while ui.view.token.wrote != "mark":
            await ui.press("n")
        dash, strongest = ui.view.token, ui.view.contributions[0]
        for shown in (f"dial {dash.dial:.2f}", percent(dash.p_mark), figure(strongest.value)):
            assert shown in ui.screen
        await ui.press("M", "r")
        with circuit.edit.applied(demo.layout):
            assert_readings_are_the_models(demo, circuit, ui.inspection.passage)
        assert ui.view.counterpart == dash
        assert ui.view.token.p_mark < dash.p_mark / 2


@piloted
async def test_the_panel_follows_the_newest_token_until_the_cursor_moves(tiny, studied):
    async with running(tiny) as ui:
        await ui.press(*"q/m", "enter")
        passage = ui.inspection.passage
        assert passage.request.prompt == "q/m"
        assert_readings_are_the_models(studied, tiny.circuit, passage)
        assert "Token 20 of 20" in ui.screen
        await ui.press("home", "right", "right", "left")
        token = passage.tokens[1]
        assert "Token 2 of 20" in ui.screen
        assert f"dial {token.dial:z.2f}" in ui.screen
        assert all(figure(value) in ui.screen for value in token.activations.values())


@piloted
async def test_keys_answer_while_the_model_works_and_escape_stops_it(tiny, monkeypatch):
    may_load, may_write = threading.Event(), threading.Semaphore(3)
    find, observe = opening.find_checkpoint, TokenStreamer.observe
    monkeypatch.setattr(
        opening, "find_checkpoint", lambda name, **_: may_load.wait(60) and find(name)
    )
    monkeypatch.setattr(
        TokenStreamer, "observe", lambda *a: may_write.acquire(True, 60) and observe(*a)
    )
    async with running(tiny, wait=False) as ui:
        await ui.pilot.press("H", "enter")
        assert "1/4 Finding its files" in ui.screen
        may_load.set()
        await ui.until(lambda: len(ui.view.tokens) == 3)
        assert "Token 3 of 3" in ui.screen
        await ui.pilot.press("left")
        may_write.release()
        await ui.until(lambda: len(ui.view.tokens) == 4)
        assert "Token 2 of 4" in ui.screen
        await ui.press("escape")
        may_write.release(100)
        await ui.press("r")
        assert (len(ui.inspection.before.tokens), len(ui.inspection.passage.tokens)) == (4, 19)


@piloted
async def test_neurons_are_edited_added_and_saved_for_serving(tiny, studied, tmp_path):
    async with running(tiny, prompt="Hi") as ui:
        first = ui.inspection.passage
        await ui.press("home", "right", "r")
        assert ui.inspection.passage.ids == first.ids
        names = [each.name for each in ui.view.contributions]
        await ui.press("m", "j", "plus", "plus", "j", "minus", "u", "g", "r")
        after = ui.inspection.passage
        assert after.model_dump()["edits"] == {
            "muted": [names[0]],
            "scales": {names[1]: 2.0},
            "guard": "ban",
        }
        muted, scaled = (ui.inspection.setup.neurons[name].neuron for name in names[:2])
        with Edit({muted: 0}, {scaled: 2}).applied(studied.layout):
            assert_readings_are_the_models(studied, tiny.circuit, after)
        assert ui.inspection.before is first
        assert "Before" in ui.screen
        assert "After · 1 muted · 1 scaled" in ui.screen

        await ui.press("o")
        await ui.press("enter")
        [added] = ui.inspection.setup.added
        await ui.press("l", "m")
        assert ui.view.scale.name == str(added.neuron)
        assert all(str(added.neuron) in token.activations for token in first.tokens + after.tokens)

        await ui.press("c", "enter")
        await ui.enter(tmp_path / "c.yaml")
        await ui.press("s")
        await ui.enter(tmp_path / "i.json")
        assert open_path(tmp_path / "i.json") == ui.inspection
    circuit = load_circuit(tmp_path / "c.yaml")
    assert (circuit.edit.clamps, circuit.edit.scales) == ({muted: 0, added.neuron: 0}, {scaled: 2})
    require_steerable(circuit, find_checkpoint(tiny.model), other_weights=False)

    async with running(tiny, open_path(tmp_path / "i.json")) as ui:
        await ui.press("U", "g", "g", "home", "r")
        assert ui.inspection.passage.ids == first.ids


@piloted
async def test_a_sentence_is_replayed_under_each_instruction(tiny):
    async with running(tiny, "The rain—and the sun", "Hi") as ui:
        assert ui.view.token.text == "—and"
        await ui.press("i")
        await ui.enter("Be [b]rief.")
        rows = ui.inspection.comparison.rows
        assert [row.instruction for row in rows[::3]] == ["", "Be [b]rief."]
        assert rows[0].dial == pytest.approx(ui.view.token.dial, abs=1e-4)
        assert len({row.dial for row in rows}) == 4
        assert "The rain▌" in ui.screen
        for row in rows:
            [line] = [line for line in ui.screen.splitlines() if f"│ {row.name} " in line]
            assert f"{row.dial:z.2f}" in line
        await ui.press("escape")
        assert "Neurons" in ui.screen


@piloted
async def test_pasted_text_stays_text_on_screen_and_in_the_svg(tiny, studied, tmp_path):
    async with running(tiny) as ui:
        ui.app.post_message(events.Paste("猫が日本 [/b][bold]x <b>&\r\nsecond—line"))
        await ui.pilot.pause()
        await ui.press("ctrl+r")
        assert ui.inspection.passage.text == "猫が日本 [/b][bold]x <b>&\nsecond—line"
        assert_readings_are_the_models(studied, tiny.circuit, ui.inspection.passage)
        assert "猫が日本 [/b][bold]x <b>&↵" in ui.screen
        await ui.pilot.click("#after", offset=(4, 1))
        assert ui.view.position == 3, "the first byte of the second character"
        await ui.press("down")
        assert ui.view.token.text == "co"

        (tmp_path / "t.txt").write_text("a\x1b[2Jb\x07")
        await ui.press("ctrl+o")
        await ui.enter(tmp_path / "t.txt")
        assert "a\\x1b[2Jb\\x07" in ui.screen
        await ui.press("x")
        await ui.enter(tmp_path / "s.svg")
    assert 'url("http' not in (tmp_path / "s.svg").read_text(encoding="utf-8")
    assert "\\x1b" in "".join(ElementTree.parse(tmp_path / "s.svg").getroot().itertext())


@pytest.fixture
def run_folder(pytester):
    prompts = gate_runs.prompts(3)
    answers = dict(zip(prompts, ["Calm, so.", "A—b—c.", "The rain—and sun."], strict=True))
    tests = """
        tests:
          - {name: colons, share: {marker: colon, max: 5%}}
          - {name: "[b]dashes", share: {marker: em_dash, max: 5%}}
    """
    gate_runs.suite(pytester.path, prompts, tests)
    recording = gate_runs.recording(pytester.path, answers)
    pytester.runpytest(f"--model={recording}", "--emdash-out=run").assert_outcomes(1, failed=1)
    return pytester.path / "run"


@piloted
async def test_a_failed_test_is_stepped_through_worst_first(tiny, studied, run_folder):
    async with running(tiny, open_path(run_folder)) as ui:
        assert (ui.inspection.passage.text, ui.view.token.wrote) == ("A—b—c.", "mark")
        assert "✗ [b]dashes" in ui.screen
        await ui.press("right_square_bracket")
        assert ui.inspection.passage.request.prompt == "Question 2?"
        assert "2 of 3" in ui.screen
        assert_readings_are_the_models(studied, tiny.circuit, ui.inspection.passage)
        await ui.press("t", "down", "enter")
        await ui.press()
        assert "✓ colons" in ui.screen
        assert "P(:)" in ui.screen
        assert "0 colons" in ui.screen


@piloted
async def test_with_no_circuit_it_shows_probabilities_and_how_to_mine(tiny):
    async with running(replace(tiny, circuit=None), prompt="Hi") as ui:
        assert ui.view.token.dial is None
        assert percent(ui.view.token.p_contrast) in ui.screen
        assert "emdash-guard mine --model" in ui.screen
        await ui.press("m")
        assert "no neuron to pick" in ui.messages
        await ui.press("o")
        await ui.press("enter")
        await ui.press("m", "r")
        assert len(ui.inspection.passage.edits.edit.clamps) == 1


@piloted
async def test_an_adapter_is_shown_beside_its_base(tiny, tmp_path):
    folder = save_any_adapter(tiny.model, tmp_path / "a", LoraConfig(target_modules=["o_proj"]))
    options = replace(tiny, model=str(folder), circuit=None, max_tokens=8)
    async with running(options, "So fraught with rain—and sun", "Hi") as ui:
        assert ui.view.token.habits["stock_phrases"].marks == 1
        await ui.press("j", "n")
        dash = ui.view.token.habits["em_dash"]
        assert dash.in_mark
        [line] = [line for line in ui.screen.splitlines() if "▸em_dash" in line]
        assert line.split()[1:4] == ["1", percent(dash.base), percent(dash.adapter)]

        kept = ui.inspection.passage.ids[: ui.view.position]
        await ui.press("M", "r")
        before, after = ui.inspection.passages
        assert before.ids[: len(kept)] == after.ids[: len(kept)] == kept
        assert before.tokens[len(kept)].habits["em_dash"].base == pytest.approx(dash.base, abs=1e-4)
        assert "Before · base model" in ui.screen
        assert "not measured" not in ui.screen
        side = ui.view.on_before
        await ui.press("a", "s")
        await ui.enter(tmp_path / "i.json")
        assert ui.view.on_before != side
        assert open_path(tmp_path / "i.json") == ui.inspection


@piloted
async def test_a_bad_model_gives_a_message(tiny, tmp_path):
    async with running(replace(tiny, model=str(tmp_path)), prompt="Hi") as ui:
        assert "Cannot inspect" in ui.screen
        await ui.press("r", "n", "down", "i", "s")
        assert "it has no config.json" in ui.messages


@piloted
async def test_a_refusal_loses_nothing(tiny, saved, tmp_path):
    foreign = tiny.circuit.model_copy(update={"fingerprint": "others"})
    async with running(replace(tiny, circuit=foreign), prompt="Hi") as ui:
        first = ui.inspection.passage
        await ui.press("m", "r")
        assert "mined on other weights" in ui.messages
        await ui.press("ctrl+o")
        await ui.enter(tmp_path)
        assert "Give a run folder" in " ".join(ui.screen.replace("│", " ").split())
        (precious := tmp_path / "[old].json").write_text("precious")
        await ui.press("escape", "s")
        await ui.enter(precious)
        assert precious.read_text() == "precious"
        await ui.press("enter")
        assert open_path(precious).passage == first
    async with running(tiny, saved) as ui:
        await ui.press("r")
        assert "read only" in ui.messages


def test_a_run_in_the_default_mode_opens_without_its_faults(run_folder):
    path = run_folder / "responses.jsonl"
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    for row in rows:
        row |= {"reasoning_effort": "default", "fault": "filtered" * ("A—b" in row["response"])}
    path.write_text("\n".join(map(json.dumps, rows)))
    responses = open_path(run_folder).tests[0].responses
    assert {recorded.answer for recorded in responses} == {"Calm, so.", "The rain—and sun."}
    assert responses[0].request.reasoning_effort == "default"
