"""The kinds of value that a suite or a markers file holds."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

Loc = tuple[str | int, ...]
"""A place in a file, as keys and list positions."""


class StrictModel(BaseModel):
    """A mapping in a user's file. It refuses unknown keys, values of the wrong type, and NaN."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


_PERCENT = r"^\s*(\d+\.?\d*|\.\d+)\s*%\s*$"


def _as_share(typed: Any) -> Any:
    value = typed
    if isinstance(typed, str):
        percent = re.match(_PERCENT, typed)
        if not percent:
            raise ValueError(f"{typed[:40]!r} is not a share. Write it like 5% or 0.05.")
        value = float(percent[1]) / 100
    if isinstance(value, int | float) and not 0 <= value <= 1:
        raise ValueError(f"a share is from 0 to 1, not {typed}. Write it like 5% or 0.05.")
    return value


def format_version(newest: int) -> AfterValidator:
    """A validator for a file's `version` key, which refuses a version later than `newest`."""

    def check(version: int) -> int:
        if not 1 <= version <= newest:
            fix = " Upgrade emdash-guard." if version > newest else ""
            raise ValueError(f"this release reads version {newest}.{fix}")
        return version

    return AfterValidator(check)


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Share = Annotated[
    float,
    BeforeValidator(_as_share),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": "number", "minimum": 0, "maximum": 1},
                {"type": "string", "pattern": _PERCENT},
            ]
        }
    ),
]
Rate = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Text = Annotated[str, Field(pattern=r"\S")]
Words = Annotated[
    list[Text],
    Field(min_length=1),
    BeforeValidator(as_list, json_schema_input_type=str | list[str]),
]
"""One word, or a list of them."""
