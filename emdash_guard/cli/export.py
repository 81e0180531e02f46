"""`emdash-guard export`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from emdash_guard.cli import model_options as shared
from emdash_guard.report.safe_text import printable

_MOST_NAMED = 8


def export(
    model: shared.Model,
    circuit: shared.CircuitFile,
    out: Annotated[Path, typer.Option(help="A new folder for the checkpoint.")],
    other_weights: shared.OtherWeights = False,
    dtype: Annotated[
        str, typer.Option(help="For an adapter's tensors: auto (as stored), float32 or bfloat16.")
    ] = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Write an ordinary checkpoint with a circuit in its weights, which any runtime can serve."""
    from emdash_guard.steering.circuit import load_circuit

    loaded = load_circuit(circuit)
    with shared.narrating() as say:
        say(f"Exporting {model}")
        # A mistake in the circuit file is reported before torch takes seconds to import.
        from emdash_guard.mining import export as exporting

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
        for how, neurons in (("clamped", loaded.clamps), ("scaled", loaded.scales))
        if neurons
    ]
    print(printable(f"Wrote {out}, with {' and '.join(changes)}."))


def _named(neurons: Collection[object]) -> str:
    return (
        ", ".join(map(str, neurons)) if len(neurons) <= _MOST_NAMED else f"{len(neurons)} neurons"
    )
