"""Whether a model can read the token ids that another checkpoint wrote."""

from collections.abc import Sequence
from typing import Any

from emdash_guard.errors import RequestError
from emdash_guard.model.digests import digest
from emdash_guard.model.loading import LoadedModel


def vocabulary_digest(tokenizer: Any) -> str:
    """Added tokens are left out, since post-training often names or appends a few."""
    added = tokenizer.added_tokens_decoder
    pieces = tokenizer.get_vocab().items()
    return digest(sorted((token, piece) for piece, token in pieces if token not in added))


def require_room(loaded: LoadedModel, tokens: Sequence[int]) -> None:
    """Checked ahead, since on a GPU an index out of range breaks every later call."""
    known = len(loaded.model.get_input_embeddings().weight)
    if max(tokens) >= known:
        raise RequestError(f"A context holds token {max(tokens)}, and this model has {known:,}.")
    if loaded.context is not None and len(tokens) > loaded.context:
        raise RequestError(
            f"A context has {len(tokens):,} tokens, and this model takes {loaded.context:,}."
        )
