"""Writing an ordinary checkpoint that has a circuit in its weights."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from emdash_guard.errors import InputError
from emdash_guard.files.destination import check_destination
from emdash_guard.mining.export_files import copy_settings, write_edited_weights
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.loading import read_config, require_steerable
from emdash_guard.model.merging import save_merged
from emdash_guard.steering.circuit import Circuit, save_circuit
from emdash_guard.steering.weight_edits import WeightEdits

CIRCUIT_COPY = "emdash-circuit.yaml"


def export(
    model: str, circuit: Circuit, out: Path, *, other_weights: bool = False, dtype: str = "auto"
) -> None:
    """Write `model` to the new folder `out`, steered by `circuit`.

    `dtype` applies only where there is an adapter to merge. Other weights are kept as stored.
    """
    check_destination(out)
    checkpoint = find_checkpoint(model)
    require_steerable(circuit, checkpoint, other_weights=other_weights)
    edits = WeightEdits(circuit.clamps, read_config(checkpoint))
    with _new_folder(out) as folder:
        if checkpoint.adapter:
            save_merged(checkpoint, folder, dtype)
            write_edited_weights(folder, folder, edits)
        else:
            copy_settings(checkpoint.base, folder)
            write_edited_weights(checkpoint.base, folder, edits)
        edits.require_applied()
        save_circuit(circuit, folder / CIRCUIT_COPY)


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """A folder that becomes `out` in one rename, if the block succeeds."""
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="unfinished-export-", dir=target.parent) as parent:
            folder = Path(parent) / "model"
            folder.mkdir()
            yield folder
            # safetensors makes files that only their owner can read, unlike a server's user.
            for weights in folder.glob("*.safetensors"):
                shutil.copymode(folder / "config.json", weights)
            folder.rename(target)  # replaces an empty folder, and nothing else
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot export to {out}: {error}") from error
