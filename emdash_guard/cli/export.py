"""`emdash-guard export`."""

from pathlib import Path
from typing import Annotated

import typer

from emdash_guard.report.safe_text import printable


def export(
    model: Annotated[str, typer.Option(help="A hub id, a short name, a folder or an adapter.")],
    circuit: Annotated[str, typer.Option(help="A circuit file, or demo.")],
    out: Annotated[Path, typer.Option(help="A new folder for the checkpoint.")],
    other_weights: Annotated[
        bool,
        typer.Option("--other-weights", help="Accept a circuit that was mined on other weights."),
    ] = False,
    dtype: Annotated[
        str, typer.Option(help="For a merged adapter: auto (float32) or bfloat16.")
    ] = "auto",
) -> None:
    """Write an ordinary checkpoint with a circuit muted, which any runtime can serve."""
    from emdash_guard.steering.circuit import load_circuit

    loaded = load_circuit(circuit)
    # A mistake in the circuit file is reported before torch takes seconds to import.
    from emdash_guard.circuits import export as exporting

    exporting.export(model, loaded, out, other_weights=other_weights, dtype=dtype)
    print(printable(f"Wrote {out}, with {', '.join(map(str, loaded.clamps))} clamped."))
