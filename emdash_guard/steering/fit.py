"""Whether a circuit may be read on a model, and whether it may steer it."""

from collections.abc import Collection
from pathlib import Path

from emdash_guard.errors import SteeringError
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.shape import ModelShape
from emdash_guard.steering.circuit import Circuit


def check_readable(circuit: Circuit, shape: ModelShape, names: Collection[str]) -> None:
    """Raise unless the circuit was made for a model of this shape, as far as can be known.

    `names` are those that the model goes by: as typed, its hub id or folder, an adapter's base.
    """
    _check_shape(circuit, _intended_shape(circuit, shape, names), shape)


def check_steerable(
    circuit: Circuit,
    shape: ModelShape,
    names: Collection[str],
    fingerprint: str,
    *,
    other_weights: bool = False,
) -> None:
    """Raise unless the circuit may steer this model. `other_weights` is the user's consent."""
    intended = _intended_shape(circuit, shape, names)
    _check_shape(circuit, intended, shape)
    if other_weights or circuit.fingerprint == fingerprint:
        return
    if circuit.fingerprint is not None:
        raise SteeringError(
            f"The circuit was mined on other weights ({circuit.model}), and its neurons may do "
            "something else here. Mine a circuit for this model, or, to steer with it anyway, "
            "add --other-weights (--emdash-other-weights in pytest)."
        )
    if intended is None:
        raise SteeringError(
            f"The circuit is for '{circuit.model}', which is not this model and cannot be found "
            "to compare shapes. If it is meant for this model, put this model's name in its "
            "`model` line."
        )


def require_steerable(
    circuit: Circuit, checkpoint: Checkpoint, *, other_weights: bool = False
) -> ModelShape:
    """Checked from the files alone, so that a circuit that does not fit costs no load."""
    shape, fingerprint = stored_shape(checkpoint), checkpoint.fingerprint()
    check_steerable(circuit, shape, checkpoint.names, fingerprint, other_weights=other_weights)
    return shape


def stored_shape(checkpoint: Checkpoint) -> ModelShape:
    """The shape of a model whose weights are not loaded. Raises if it cannot be steered."""
    from emdash_guard.model.layout import shape_of
    from emdash_guard.model.loading import read_config

    return shape_of(read_config(checkpoint))


def _check_shape(circuit: Circuit, intended: ModelShape | None, shape: ModelShape) -> None:
    if intended is not None and intended != shape:
        raise SteeringError(
            f"The circuit is for {circuit.model} ({intended}), "
            f"but this model has another shape ({shape})."
        )
    for entry in circuit.neurons:
        shape.mlp_of(entry.neuron)


def _intended_shape(
    circuit: Circuit, shape: ModelShape, names: Collection[str]
) -> ModelShape | None:
    """Neurons of a small model are in range for a larger one, so the range alone proves little."""
    if circuit.shape is not None:
        return circuit.shape
    is_checkpoint = (Path(circuit.model) / "config.json").is_file()
    if not is_checkpoint and _last_part(circuit.model) in map(_last_part, names):
        return shape
    from transformers import AutoConfig

    from emdash_guard.model.layout import shape_of

    try:
        return shape_of(AutoConfig.from_pretrained(circuit.model, trust_remote_code=False))
    except (OSError, ValueError):
        return None


def _last_part(name: str) -> str:
    return Path(name).name.casefold()
