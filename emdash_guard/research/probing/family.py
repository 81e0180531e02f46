"""Whether checkpoints can read each other's contexts, checked before any weights load."""

from collections.abc import Sequence

from transformers import AutoTokenizer

from emdash_guard.errors import InputError
from emdash_guard.gate.contexts import Contexts
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.loading import read_config
from emdash_guard.model.replaying import vocabulary_digest
from emdash_guard.model.shape import shape_of
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.fit import check_readable


def require_family(
    checkpoints: Sequence[Checkpoint], circuit: Circuit, saved: Contexts | None
) -> None:
    """The reference is the one that wrote the saved contexts, or else the first checkpoint."""
    reference = saved and (saved.model, saved.shape, saved.vocabulary)
    for checkpoint in checkpoints:
        shape = shape_of(read_config(checkpoint))
        reference = reference or (checkpoint.name, shape, _vocabulary(checkpoint))
        name, wanted_shape, vocabulary = reference
        if shape != wanted_shape:
            raise InputError(
                f"{checkpoint.name} ({shape}) has another shape than {name} ({wanted_shape}). "
                "A probe compares checkpoints of one family."
            )
        if _vocabulary(checkpoint) != vocabulary:
            raise InputError(
                f"{checkpoint.name} has another vocabulary than {name}, so it cannot read that "
                "model's tokens."
            )
        check_readable(circuit, shape, [name, *checkpoint.names])


def _vocabulary(checkpoint: Checkpoint) -> str:
    try:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.tokenizer, trust_remote_code=False)
    except Exception as error:  # damaged files surface as almost any type
        raise InputError(f"Cannot read the tokenizer of {checkpoint.name}: {error}") from error
    return vocabulary_digest(tokenizer)
