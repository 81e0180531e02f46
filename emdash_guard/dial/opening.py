"""Opening what `inspect` was given: a saved inspection, a text or a run, and then the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from emdash_guard.dial.inspection import (
    InspectedPassage,
    Inspection,
    InspectOptions,
    load_inspection,
)
from emdash_guard.dial.remote import NEEDS_THE_WEIGHTS, RemoteInspector
from emdash_guard.errors import InputError
from emdash_guard.files import read_text
from emdash_guard.gate.run_folder import OpenedRun, open_run
from emdash_guard.markers.built_in import BUILT_IN, usual_contrast
from emdash_guard.markers.marker import Marker
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.request import Request
from emdash_guard.records.json_formats import read_json_lines
from emdash_guard.records.responses import RESPONSES_FILE, RUN_FILE

if TYPE_CHECKING:
    from emdash_guard.dial.adapter import AdapterInspector
    from emdash_guard.dial.inspector import Emit, Inspector

    AnyInspector = Inspector | AdapterInspector | RemoteInspector


@dataclass(frozen=True)
class RunResponse:
    """One response from a gate run."""

    request: Request
    answer: str
    instruction: str | None
    fingerprint: str | None
    """The fingerprint of the weights that wrote it, if the backend knew it."""
    marker: Marker | None = None
    """The test's marker. It is None if the run did not store the marker's definition."""
    model: str = "another model"
    reasoning: str = ""


@dataclass(frozen=True)
class RunTest:
    name: str
    passed: bool
    responses: list[RunResponse]
    """The test's worst examples come first."""


@dataclass(frozen=True)
class RunFolder:
    model: str
    tests: list[RunTest]
    """Failures come first."""


Opened = Inspection | RunFolder | str


def open_path(path: Path) -> Opened:
    """A saved inspection, a gate's run, or text to read as a response."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder.")
    if path.is_dir():
        return _open_run(path)
    if path.name in (RUN_FILE, RESPONSES_FILE):
        return _open_run(path.parent)
    if path.suffix.casefold() not in (".txt", ".md"):
        return load_inspection(path)
    if not (text := read_text(path).strip()):
        raise InputError(f"{path} is empty.")
    return text


def _open_run(folder: Path) -> RunFolder:
    opened = open_run(folder)
    reasoning = {
        (str(row.get("prompt")), str(row.get("response"))): str(row.get("reasoning") or "")
        for row in read_json_lines(folder / RESPONSES_FILE)
    }
    tests = [_test(opened, key, reasoning) for key, rows in opened.responses.items() if rows]
    if not tests:
        raise InputError(f"No test in {folder} has a response to read.")
    return RunFolder(opened.run.model, sorted(tests, key=lambda test: test.passed))


def _test(opened: OpenedRun, key: str, reasoning: dict[tuple[str, str], str]) -> RunTest:
    run, result = opened.run, opened.run.results[key]
    marker = opened.markers.get(result.marker)
    instructions = [group.instruction for group in result.groups if group.instruction]
    weights = run.backend.get("fingerprint")
    responses = [
        RunResponse(
            request,
            answer,
            next(filter(request.prompt.endswith, instructions), None),
            weights,
            marker,
            run.model,
            reasoning.get((request.prompt, answer), ""),
        )
        for request, answer in opened.responses[key]
    ]
    worst = {example.answer: rank for rank, example in enumerate(result.worst)}
    responses.sort(key=lambda recorded: worst.get(recorded.answer, len(result.worst)))
    return RunTest(f"{result.test}[{result.decoding}]", result.passed, responses)


def steps(options: InspectOptions) -> tuple[str, ...]:
    """The steps of `load_inspector`, as the progress bar names them."""
    local = ("Finding its files", "Importing torch", "Loading the weights", "Measuring the neurons")
    return ("Asking the server for its circuit",) if options.endpoint else local


def require_local(inspector: "AnyInspector", what: str) -> "Inspector | AdapterInspector":
    if isinstance(inspector, RemoteInspector):
        raise InputError(f"{what} {NEEDS_THE_WEIGHTS}")
    return inspector


def require_neurons(inspector: "AnyInspector", what: str) -> "Inspector":
    if inspector.setup.base:
        raise InputError(f"{what} needs the adapter by itself. Start inspect again with --no-base.")
    return cast("Inspector", require_local(inspector, what))


def generate(
    inspector: "AnyInspector",
    inspection: Inspection,
    kept: Sequence[int],
    sink: Callable[[InspectedPassage], "Emit"],
) -> None:
    """Write the inspection's passage, and for an adapter that of its base too.

    `sink` gives the callback that takes a passage's tokens.
    """
    passage = inspection.passages[-1]
    if inspection.setup.base:
        before = inspection.before = InspectedPassage(request=passage.request)
        both = cast("AdapterInspector", inspector)
        both.generate_both(passage.request, kept, sink(before), sink(passage))
    else:
        one = cast("Inspector | RemoteInspector", inspector)
        one.generate(inspection.setup, passage, kept, sink(passage))


def load_inspector(
    options: InspectOptions, begun: Callable[[int], None] = lambda _: None
) -> "AnyInspector":
    """Load the model, or connect to its server. `begun` is called with each step's number."""
    begun(0)
    if options.endpoint:
        return RemoteInspector(options)
    checkpoint = find_checkpoint(options.model, trust_remote_code=options.trust_remote_code)
    beside_base = checkpoint.adapter and options.with_base and not options.circuit
    if len(options.markers) > 1 and not beside_base:
        names = ", ".join(marker.name for marker in options.markers)
        raise InputError(
            f"Choose one of {names} with --marker. Several markers can be followed at once only "
            "for an adapter beside its base model."
        )
    begun(1)
    from emdash_guard.dial.adapter import AdapterInspector
    from emdash_guard.dial.inspector import Inspector
    from emdash_guard.measuring.contrast import MarkChoice
    from emdash_guard.measuring.studied_model import load_studied_model
    from emdash_guard.steering.circuit import check_readable, stored_shape

    if beside_base:
        begun(2)
        return AdapterInspector(checkpoint, options)
    marker = options.marker or BUILT_IN["em_dash"]
    contrast = usual_contrast(marker)
    if circuit := options.circuit:
        check_readable(circuit, stored_shape(checkpoint), checkpoint.names)
        if not options.marker or marker.name == circuit.marker:
            marker, contrast = circuit.dial_marker(), circuit.contrast
    begun(2)
    studied = load_studied_model(checkpoint, [marker], device=options.device, dtype=options.dtype)
    begun(3)
    return Inspector(MarkChoice(studied, marker, contrast), options)
