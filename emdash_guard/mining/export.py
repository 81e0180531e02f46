"""Writing an ordinary checkpoint that has a circuit in its weights."""

from pathlib import Path

from safetensors import SafetensorError

from emdash_guard.errors import InputError
from emdash_guard.files.destination import check_destination
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.loading import read_config
from emdash_guard.model.saving import new_folder, save_checkpoint
from emdash_guard.steering.circuit import Circuit, save_circuit
from emdash_guard.steering.fit import require_steerable
from emdash_guard.steering.weight_edits import WeightEdits

CIRCUIT_COPY = "emdash-circuit.yaml"


def export(
    model: str,
    circuit: Circuit,
    out: Path,
    *,
    other_weights: bool = False,
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> None:
    """Write `model` to the new folder `out`, steered by `circuit`.

    `dtype` applies only to the tensors that an adapter changes.
    """
    check_destination(out)
    checkpoint = find_checkpoint(model, trust_remote_code=trust_remote_code)
    require_steerable(circuit, checkpoint, other_weights=other_weights)
    edits = WeightEdits(circuit, read_config(checkpoint))
    try:
        with new_folder(out) as folder:
            save_checkpoint(checkpoint, folder, dtype, edits)
            edits.require_applied()
            save_circuit(circuit, folder / CIRCUIT_COPY)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot export to {out}: {error}") from error
