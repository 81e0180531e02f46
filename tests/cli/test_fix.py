"""What `fix` decides without a model: its folder, its options, and the limits of its suite."""

import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.cli.next_steps import fix_command
from emdash_guard.errors import InputError
from emdash_guard.fitting.fix_folder import new_fix
from emdash_guard.gate.cases import load_suite
from emdash_guard.gate.changes import Change
from emdash_guard.markers.built_in import BUILT_IN, circuit_marker
from emdash_guard.markers.marker import custom_marker
from emdash_guard.measuring.fix_record import FixRecord, read_fix
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.records.prompts import Prompt
from emdash_guard.report.fix import limit, suite_file
from emdash_guard.stats import intervals

RECORD = FixRecord(edit="adapter", model="m", habits=["em_dash"], generation=GenerationSettings())
CHARS = 400


def write(out, force=False, **files):
    with new_fix(out, RECORD, force=force) as folder:
        for name, text in files.items():
            (folder / name).write_text(text)


def held(out):
    return {path.name: path.read_text() for path in out.iterdir() if path.name != "fix.json"}


def test_force_replaces_an_earlier_fix_and_keeps_the_users_files(tmp_path):
    write(tmp_path, a="1", b="1")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="add --force"):
        write(tmp_path, a="2")
    with pytest.raises(InputError, match="notes is not as `fix` left it"):
        write(tmp_path, force=True, a="2", notes="2")
    write(tmp_path, force=True, a="2")
    assert held(tmp_path) == {"a": "2", "notes": "mine"}

    (tmp_path / "a").write_text("edited")
    with pytest.raises(InputError, match="a is not as `fix` left it"):
        write(tmp_path, force=True, a="3")
    assert held(tmp_path) == {"a": "edited", "notes": "mine"}


def test_a_failure_leaves_no_folder_and_spares_an_earlier_fix(tmp_path):
    write(tmp_path / "old", a="1")
    for name in ("old", "new"):
        with pytest.raises(InputError, match="Cannot write"):
            write(tmp_path / name, force=True, **{"a": "2", "no/such": "2"})
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert held(tmp_path / "old") == {"a": "1"}


def test_a_record_of_a_later_release_is_refused(tmp_path):
    (tmp_path / "fix.json").write_text(RECORD.model_copy(update={"version": 2}).model_dump_json())
    with pytest.raises(InputError, match="Upgrade emdash-guard"):
        read_fix(tmp_path)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--model=m --out=. --force", "holds files that `fix` did not write"),
        ("--model=m --out=notes", "is not a folder"),
        ("--model=m --out=notes/fixed", "Cannot write"),
        ("--model=m", "with --out"),
        ("--out=fixed", "Name the model"),
        ("--model=m --out=fixed --marker=em_dsh", "em_dash"),
        ("--model=m --out=fixed --max-requests=9", "--max-requests is for a server"),
        ("--model=m --out=fixed --endpoint= --minutes=0", "--minutes is for fitting an adapter"),
    ],
)
def test_a_mistake_is_refused_before_any_work(typed, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, ["fix", *typed.split()], catch_exceptions=False)
    assert held(tmp_path) == {"notes": "mine"}


def measured(marker, before, after):
    """From each answer's number of marks."""
    sides = [intervals.Tally.of(c, [CHARS] * len(c), range(len(c))) for c in (before, after)]
    old, new = (intervals.rate(side, 0.05) for side in sides)
    marks, answers = (sum(before), sum(after)), (len(before), len(after))
    return Change(
        marker=marker, unit="chars", before=old, after=new, marks=marks, answers=answers, fall=None
    )


@pytest.mark.parametrize(("marks", "left"), [(15, 0.1), (60, 0.1), (60, 0.7), (200, 0.05)])
def test_the_fixed_model_keeps_its_limit_and_the_unfixed_one_breaks_it(marks, left):
    random, trials = np.random.default_rng(0), 300

    def drawn(share):
        """200 answers, whose marks come in bursts."""
        return random.poisson(random.gamma(0.2, marks * share / 200 / 0.2, 200))

    fixed_fails = unfixed_passes = claimed = 0
    for _ in range(trials):
        most, is_clear = limit(measured("bold", drawn(1), drawn(left)), samples=1)
        fixed_fails += drawn(left).mean() * 1000 / CHARS > most
        unfixed_passes += is_clear and drawn(1).mean() * 1000 / CHARS <= most
        claimed += is_clear
    assert fixed_fails <= 0.01 * trials
    assert unfixed_passes <= 0.05 * trials
    # Where it is not claimed, the report warns that the unfixed model may pass.
    assert claimed >= 0.75 * trials or marks < 60 or left > 0.1


@pytest.mark.parametrize("format", ["chat", "raw"])
def test_the_suite_asks_as_the_fix_did_and_needs_no_other_file(format, tmp_path):
    markers = [custom_marker("pet", words=["odd"]), circuit_marker("!", {}), BUILT_IN["bold"]]
    changes = [measured(m.name, [m.name != "bold"] * 60, [0] * 60) for m in markers]
    generation = GenerationSettings(40, "Be brief.", "low", 16, {"tone": "dry"}, format)
    prompts = [Prompt(prompt=f"Go {number}: now") for number in range(60)]
    text, warnings = suite_file(markers, changes, prompts, generation)
    (tmp_path / "fix.suite.yaml").write_text(text)
    cases = load_suite(tmp_path / "fix.suite.yaml")
    sanity = ["answers easy questions[greedy]"] * (format == "chat")
    assert [case.name for case in cases] == ["pet[sampled]", "![sampled]", *sanity]
    assert not warnings
    request = next(cases[0].requests(1))
    assert (request.format, request.max_tokens, request.prompt) == (format, 40, "Go 0: now")
    if format == "chat":
        asked = request.messages[0].content, request.reasoning_effort, request.template_args
        assert asked == ("Be brief.", "low", {"tone": "dry"})
    assert suite_file(markers, [measured("pet", [1, 0], [1, 0])], prompts, generation)[1]


def test_a_suggested_command_names_the_same_habits():
    markers = [BUILT_IN["bold"], custom_marker("pet", words=["odd one", "delve"])]
    expected = ["--model=m", "--marker=bold", "--words=odd one,delve", "--out=fixed"]
    assert shlex.split(fix_command("m", markers))[2:] == expected
