"""Whether checkpoints can read each other's contexts, checked before any weights load."""

from collections.abc import Sequence

from emdash_guard.errors import InputError
from emdash_guard.gate.contexts import Contexts
from emdash_guard.markers.marker import Marker
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.loading import load_tokenizer, vocabulary_digest
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.fit import check_readable, stored_shape


def require_family(
    checkpoints: Sequence[Checkpoint], circuit: Circuit, saved: Contexts | None
) -> None:
    """The reference is the one that wrote the saved contexts, or else the first checkpoint."""
    reference = saved and (saved.model, saved.shape, saved.vocabulary)
    for checkpoint in checkpoints:
        shape = stored_shape(checkpoint)
        own_vocabulary = vocabulary_digest(load_tokenizer(checkpoint))
        reference = reference or (checkpoint.name, shape, own_vocabulary)
        name, wanted_shape, vocabulary = reference
        if shape != wanted_shape:
            raise InputError(
                f"{checkpoint.name} ({shape}) has another shape than {name} ({wanted_shape}). "
                "A probe compares checkpoints of one family."
            )
        if own_vocabulary != vocabulary:
            raise InputError(
                f"{checkpoint.name} has another vocabulary than {name}, so it cannot read that "
                "model's tokens."
            )
        check_readable(circuit, shape, [name, *checkpoint.names])


def spelt_marker(circuit: Circuit) -> Marker:
    """The instruments read a mark's probability anywhere, so it must have tokens of its own."""
    marker = circuit.find_markers()[0]
    if not marker.spellings:
        raise InputError(f"This works on punctuation, and the circuit's dial reads {marker.name}.")
    return marker
