"""Reading what to fix from a failed run. torch is not imported, so a mistake shows at once."""

import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.gate.result import Result
from emdash_guard.gate.run_folder import OpenedRun, open_run
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.options import BRIEF, GenerationSettings
from emdash_guard.model.request import Request


@dataclass(frozen=True)
class FailedRun:
    """What `fix --run` and `mine --run` take from a run of the gate."""

    model: str | None
    """None where the run had no weights of its own: an endpoint, or recorded responses."""
    served_model: str | None
    """The model's name on its server, if the run asked one."""
    markers: list[Marker]
    """The markers of the tests that failed for too many marks, in order of their failures."""
    generation: GenerationSettings
    prompts: frozenset[str]
    suites: list[str]
    known_markers: dict[str, Marker]

    def command(self, model: str, circuit: Path) -> str:
        """The pytest command that runs the same suites with the circuit."""
        return shlex.join(
            ["pytest", *self.suites, f"--model={model}", f"--emdash-circuit={circuit}"]
        )


def read_failed_run(folder: Path) -> FailedRun:
    opened = open_run(folder)
    run = opened.run
    failed = {key: result for key, result in run.results.items() if result.has_too_many}
    if not failed:
        cause = "passed" if run.passed else "has no test that failed for too many marks"
        raise InputError(f"The run in {folder} {cause}, so there is nothing to mine or fix.")
    names = Counter(result.marker for result in failed.values())
    if unknown := names.keys() - opened.markers.keys():
        raise InputError(
            f"The run in {folder} does not hold the definition of '{min(unknown)}'. Run it again."
        )
    return FailedRun(
        model=run.model if run.has_weights else None,
        served_model=run.model if run.backend.get("backend") == "endpoint" else None,
        markers=[opened.markers[name] for name, _ in names.most_common()],
        generation=_commonest_settings(opened, failed),
        prompts=frozenset(r.prompt for rows in opened.responses.values() for r, _ in rows),
        suites=run.selection,
        known_markers=opened.markers,
    )


def _commonest_settings(opened: OpenedRun, failed: dict[str, Result]) -> GenerationSettings:
    asked = [_generation(request) for key in failed for request, _ in opened.responses[key]]
    if not asked:
        raise InputError("The tests that failed have no responses in this run.")
    commonest = Counter(map(repr, asked)).most_common(1)[0][0]
    return next(generation for generation in asked if repr(generation) == commonest)


def _generation(request: Request) -> GenerationSettings:
    first, is_chat = request.messages[0], request.format == "chat"
    return GenerationSettings(
        max_tokens=min(request.max_tokens, BRIEF.max_tokens),
        system=first.content if first.role == "system" else None,
        reasoning_effort=request.reasoning_effort or ("none" if is_chat else "default"),
        reasoning_tokens=min(request.reasoning_tokens, BRIEF.reasoning_tokens),
        template_args=dict(request.template_args),
        format=request.format,
    )
