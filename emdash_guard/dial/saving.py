"""An inspection as a JSON file."""

import json
from pathlib import Path

from pydantic import ValidationError

from emdash_guard.dial.readings import FORMAT, Inspection
from emdash_guard.errors import InputError
from emdash_guard.files.destination import write_file
from emdash_guard.files.problems import first_problem
from emdash_guard.files.text_file import read_text

_MOST_CHARACTERS = 200_000_000


def as_json(inspection: Inspection) -> str:
    """In ASCII, so that a model's control characters are inert when it is printed."""
    return json.dumps(inspection.model_dump(mode="json"))


def save_inspection(inspection: Inspection, path: Path) -> None:
    write_file(path, as_json(inspection))


def load_inspection(path: Path) -> Inspection:
    try:
        stored = json.loads(read_text(path, _MOST_CHARACTERS))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a saved inspection: it is not JSON ({error}).") from error
    if not isinstance(stored, dict) or "setup" not in stored:
        raise InputError(f"{path} is not a saved inspection.")
    if isinstance(version := stored.get("format"), int) and version > FORMAT:
        raise InputError(f"{path} has inspection format {version}. Upgrade emdash-guard.")
    try:
        return Inspection.model_validate(stored)
    except ValidationError as error:
        raise InputError(f"{path} is damaged at {first_problem(error)}.") from error
