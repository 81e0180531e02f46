"""`export`: writing an edit in a form that other programs can serve."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from emdash_guard.cli import options as shared
from emdash_guard.report.blocks import printable

_MOST_NAMED = 8


def export(
    model: shared.Model,
    circuit: shared.CircuitFile,
    out: Annotated[Path, typer.Option(help="A new folder for the checkpoint.")],
    other_weights: shared.OtherWeights = False,
    dtype: Annotated[
        str,
        typer.Option(
            help="The dtype in which to merge an adapter: auto (as stored), float32 or bfloat16."
        ),
    ] = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Write an ordinary checkpoint with a circuit in its weights, which any runtime can serve."""
    from emdash_guard.steering.circuit import load_circuit

    loaded = load_circuit(circuit)
    with shared.narrating() as say:
        say(f"Exporting {model}")
        # A mistake in the circuit file is reported before torch takes seconds to import.
        from emdash_guard.steering import export as exporting

        exporting.export(
            model,
            loaded,
            out,
            other_weights=other_weights,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
        )
    changes = [
        f"{_named(neurons)} {how}"
        for how, neurons in (("clamped", loaded.edit.clamps), ("scaled", loaded.edit.scales))
        if neurons
    ]
    print(printable(f"Wrote {out}, with {' and '.join(changes)}."))


def _named(neurons: Collection[object]) -> str:
    return (
        ", ".join(map(str, neurons)) if len(neurons) <= _MOST_NAMED else f"{len(neurons)} neurons"
    )
