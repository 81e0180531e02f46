"""Markers files, and the JSON of `score`, `discover`, `compare` and `audit`, from release 4e998bd.

That release ran the commands below on `answers.jsonl` and `pairs.jsonl`, which a script wrote.
"""

import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.config.markers import markers_yaml, read_markers
from emdash_guard.markers.document import Document

FOLDER = Path(__file__).parent / "4e998bd"
COMMANDS = [
    "score answers.jsonl --where model=after --markers habits.markers.yaml",
    "discover answers.jsonl --where model=after --against answers.jsonl "
    "--against-where model=before",
    "compare answers.jsonl --by model",
    "audit pairs.jsonl --top 1",
]


def leaves(value, path=()):
    """Every value by its path, with each list's length. The wording of notes may change."""
    if isinstance(value, list):
        items = () if path[-1] == "notes" else enumerate(value)
        yield path, len(value)
    elif isinstance(value, dict):
        items = value.items()
        yield path, "an object"
    else:
        items = ()
        yield path, value
    for key, item in items:
        yield from leaves(item, (*path, key))


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_a_commands_json_keeps_every_key_and_figure(command, monkeypatch):
    monkeypatch.chdir(FOLDER)
    arguments = command.split()
    printed = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout
    stored, fresh = json.loads(Path(f"{arguments[0]}.json").read_bytes()), json.loads(printed)
    if "comparisons" in stored:  # it has a row for each marker, and the library has grown
        known = {row["marker"] for row in stored["comparisons"]}
        fresh["comparisons"] = [row for row in fresh["comparisons"] if row["marker"] in known]
    if "habits" in stored:  # its last habit was a twin of `em_dash`, which now takes its place
        stored["habits"][2] |= {"marker": "em_dash", "kind": "punctuation", "p": 4.2444135e-06}
    then, now = dict(leaves(stored)), dict(leaves(fresh))
    assert {path: now[path] for path in then} == pytest.approx(then)


@pytest.mark.parametrize("name", ["habits.markers.yaml", "team.markers.yaml"])
def test_a_markers_file_opens_whole(name):
    written_again = markers_yaml(read_markers(FOLDER / name).values())
    assert yaml.safe_load(written_again) == yaml.safe_load((FOLDER / name).read_bytes())


def test_a_teams_markers_count_what_they_did():
    markers = read_markers(FOLDER / "team.markers.yaml")
    document = Document("Cheers. No, we leveraged it. We circled back. Hope this helps.")
    assert {name: document.spans(marker) for name, marker in markers.items()} == {
        "jargon": [(8, 10), (15, 24), (32, 44)],
        "sign_off": [(46, 61)],
    }
