"""`export`: writing an edit in a form that other programs can serve."""

import shlex
from collections.abc import Collection
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from emdash_guard.cli import options as shared
from emdash_guard.errors import InputError
from emdash_guard.report.blocks import printable

if TYPE_CHECKING:
    from emdash_guard.steering.circuit import Circuit

_MOST_NAMED = 8


class ExportFormat(StrEnum):
    CHECKPOINT = "checkpoint"
    LORA = "lora"
    GGUF = "gguf"


def export(
    model: shared.Model,
    out: Annotated[
        Path, typer.Option(help="A new folder to write, or a new file with --format gguf.")
    ],
    circuit: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A circuit file, or the name of a shipped circuit, such as demo. It is optional "
            "when --model is an adapter.",
        ),
    ] = None,
    format: Annotated[
        ExportFormat,
        typer.Option(
            case_sensitive=False,
            help="checkpoint is a whole model, for any runtime. lora is a PEFT adapter, for vLLM "
            "and SGLang. gguf is an adapter for llama.cpp and ollama.",
        ),
    ] = ExportFormat.CHECKPOINT,
    other_weights: shared.OtherWeights = False,
    dtype: Annotated[
        str,
        typer.Option(
            help="The dtype in which to merge an adapter: auto (as stored), float32 or bfloat16."
        ),
    ] = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Write an adapter or a circuit in a form that runs with none of this tool's code."""
    from emdash_guard.steering.circuit import load_circuit

    if out.suffix.casefold() == ".gguf" and format is not ExportFormat.GGUF:
        raise InputError(f"{out} would be a folder. To write a GGUF file, add --format gguf.")
    loaded = None if circuit is None else load_circuit(circuit)
    with shared.narrating() as say:
        say(f"Exporting {model}")
        # A mistake in the circuit file is reported before torch takes seconds to import.
        from emdash_guard.steering import export as exporting

        command = exporting.export(
            model,
            loaded,
            out,
            format=format,
            other_weights=other_weights,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
        )
    lines = [f"Wrote {out}{_changes(loaded)}.", "", _how_to_serve(format, out, command)]
    for line in [*lines, f"  {shlex.join(command)}"]:
        print(printable(line))


def _changes(circuit: "Circuit | None") -> str:
    if circuit is None:
        return ""
    kinds = (("clamped", circuit.edit.clamps), ("scaled", circuit.edit.scales))
    return ", with " + " and ".join(f"{_named(neurons)} {how}" for how, neurons in kinds if neurons)


def _named(neurons: Collection[object]) -> str:
    return (
        ", ".join(map(str, neurons)) if len(neurons) <= _MOST_NAMED else f"{len(neurons)} neurons"
    )


def _how_to_serve(format: ExportFormat, out: Path, command: list[str]) -> str:
    if format is ExportFormat.LORA:
        return (
            f"To serve it, run this and ask for the model '{out.resolve().name}'. "
            "The base's name gives the unedited model."
        )
    if format is ExportFormat.GGUF:
        return f"To serve it, run this with your GGUF file of the base in place of {command[2]}:"
    return "To serve it:"
