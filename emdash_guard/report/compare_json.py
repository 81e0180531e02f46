"""What `emdash-guard compare --json` prints."""

import math
from dataclasses import asdict
from typing import Any

from emdash_guard.analysis.compare.result import Comparison

JSON_FORMAT = 1


def comparison_json(comparison: Comparison) -> Any:
    """`comparisons` is flat, with a row for each marker of each contrast."""
    data = asdict(comparison)
    rows = [
        {
            "a": contrast["a"]["name"],
            "b": contrast["b"]["name"],
            "contrast": index,
            **{key: contrast[key] for key in ("language", "role", "per")},
            **change,
        }
        for index, contrast in enumerate(data["contrasts"])
        for change in contrast.pop("changes")
    ]
    return without_infinities({"format": JSON_FORMAT, **data, "comparisons": rows})


def without_infinities(value: Any) -> Any:
    """JSON has no infinity, so an unbounded figure is null."""
    if isinstance(value, dict):
        return {key: without_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_infinities(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
