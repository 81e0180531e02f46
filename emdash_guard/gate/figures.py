"""Per-prompt figures as a run stores them: a line of numbers for each column, to keep it small."""

from dataclasses import fields
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from emdash_guard.stats.rise import PerPrompt

_COLUMNS = [column.name for column in fields(PerPrompt)]


def _as_text(figures: PerPrompt) -> dict[str, str]:
    return {
        name: " ".join(f"{x:.8g}" for x in getattr(figures, name).tolist()) for name in _COLUMNS
    }


def _from_text(stored: Any) -> PerPrompt:
    if isinstance(stored, PerPrompt):
        return stored
    if not isinstance(stored, dict):
        raise ValueError("these are not per-prompt figures")
    table = np.array([str(stored.get(name)).split() for name in _COLUMNS], dtype=float)
    figures = PerPrompt(*table)
    in_range = np.isfinite(table).all() and (table >= 0).all()
    if not in_range or (figures.answers[table.any(axis=0)] < 1).any():
        raise ValueError("these figures cannot have come from answers")
    return figures


Figures = Annotated[PerPrompt, PlainValidator(_from_text), PlainSerializer(_as_text)]
