"""`fix.json`: the habits that a fix is for, how the model was asked, and what was measured."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from emdash_guard.config.markers import MarkerDefinition, carried_markers
from emdash_guard.config.problems import first_problem
from emdash_guard.config.values import format_version
from emdash_guard.errors import InputError
from emdash_guard.files import read_text
from emdash_guard.gate.result import Stored
from emdash_guard.markers.built_in import circuit_marker
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.options import GenerationSettings

FIX_FILE = "fix.json"
VERSION = 1


class FixRecord(Stored):
    """It holds no date, since it is part of the digest under which responses are cached."""

    version: Annotated[int, format_version(VERSION)] = VERSION
    edit: Literal["adapter", "system prompt"]
    model: str
    """The model that was fixed, by a name that finds it from any working directory."""
    is_on_adapter: bool = False
    """Whether that model was an adapter, whose weights this one includes."""
    habits: list[str]
    markers: dict[str, MarkerDefinition] = Field(default_factory=dict)
    """The definitions of the habits that are not built in."""
    generation: GenerationSettings
    figures: dict[str, Any] = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each other file that `fix` wrote, so that it replaces only its own."""

    def find_markers(self) -> list[Marker]:
        own = carried_markers(self.markers)
        return [circuit_marker(name, own) for name in self.habits]


def read_fix(folder: Path | None) -> FixRecord | None:
    """The record in a folder such as `Checkpoint.adapter`, or None if `fix` did not write one."""
    if folder is None or not (path := folder / FIX_FILE).is_file():
        return None
    try:
        return FixRecord.model_validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(f"Cannot read {path}: {first_problem(error).rstrip('.')}.") from error
