"""The commands that one command suggests running next."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.report.blocks import Command

if TYPE_CHECKING:
    from emdash_guard.markers.marker import Marker

_MOST_WORDS = 30


def flags(options: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Options as a user would type them. Those that are None or False were not given."""
    return [
        f"--{prefix}{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, given in options.items()
        for value in (given if isinstance(given, list | tuple) else [given])
        if value is not None and value is not False
    ]


def operand(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def model_argument(folder: Path) -> str:
    """A name for the folder that `--model` cannot take for a shipped model's, such as demo."""
    from emdash_guard.model.checkpoint import SHORT_NAMES

    return f"./{folder}" if str(folder).casefold() in ("demo", *SHORT_NAMES) else operand(folder)


def fix_command(model: str, markers: "Sequence[Marker]" = (), /, **options: Any) -> str:
    """A marker of the user's own is given by its words if they are few, and else needs its file."""
    names, words, needs_file = [], list[str](), False
    for marker in markers:
        phrasing = marker.phrasing
        if marker is BUILT_IN.get(marker.name) or marker.spellings or phrasing is None:
            names.append(marker.name)
        elif phrasing.patterns or phrasing.at or phrasing.inflect or not _fit(phrasing.words):
            names.append(marker.name)
            needs_file = True
        else:
            words += phrasing.words
    habits = {"marker": names, "words": ",".join(words) or None}
    habits["markers"] = "YOUR_MARKERS.yaml" if needs_file else None
    typed = [*flags({"model": model, **habits}), *flags(options), "--out=fixed"]
    return shlex.join(["emdash-guard", "fix", *typed])


def _fit(words: Sequence[str]) -> bool:
    """Whether --words can take them."""
    return len(words) <= _MOST_WORDS and "," not in "".join(words)


def shipping_commands(adapter: str, *, trust_remote_code: bool = False) -> list[Command]:
    """PEFT and vLLM load an adapter as it is, and other runtimes need an export."""

    def export(format: str, out: str) -> str:
        options = {"model": adapter, "format": format, "out": out}
        return shlex.join(
            ["emdash-guard", "export", *flags(options | {"trust_remote_code": trust_remote_code})]
        )

    return [
        Command(
            "PEFT and vLLM load the adapter as it is. For llama.cpp or ollama",
            export("gguf", "fix.gguf"),
        ),
        Command("Or to merge it into a whole model", export("checkpoint", "fixed-model")),
    ]
