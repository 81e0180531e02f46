"""The model under study, and the two marks that it is choosing between."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from emdash_guard.errors import InputError
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.decoding import Decoder
from emdash_guard.model.layout import Layout
from emdash_guard.model.loading import LoadedModel, load_model
from emdash_guard.model.push import measure_push
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.fit import stored_shape
from emdash_guard.steering.hooks import steer
from emdash_guard.steering.vocabulary import read_vocabulary

_PLAIN_TEXT = "The rain had stopped by noon, and the two of them walked down to the harbour"


class Subject:
    def __init__(
        self, loaded: LoadedModel, marker: str = "em_dash", contrast: str = "comma"
    ) -> None:
        self.loaded = loaded
        self.marker, self.contrast = marker, contrast
        self.layout = Layout(loaded.model.requires_grad_(False))
        self.decoder = Decoder(loaded)
        self.vocabulary = read_vocabulary(loaded.tokenizer)
        self.mark_tokens = self.vocabulary.marker_tokens(marker)
        marks = set(self.mark_tokens)
        self.contrast_tokens = [
            token for token in self.vocabulary.marker_tokens(contrast) if token not in marks
        ]
        if not self.contrast_tokens:
            raise InputError(f"The marker '{marker}' cannot be its own contrast, '{contrast}'.")

    @cached_property
    def push(self) -> Tensor:
        """Every neuron's, in the order of `ModelShape.position`."""
        text = self.loaded.tokenizer.encode(_PLAIN_TEXT)
        return measure_push(self.layout, text, self.mark_tokens, self.contrast_tokens)

    def log_odds(self, logits: Tensor) -> Tensor:
        """Of the mark against every other token, at each position."""
        marks = logits[..., self.mark_tokens].logsumexp(-1)
        return marks - self.without_mark(logits).logsumexp(-1)

    def without_mark(self, logits: Tensor) -> Tensor:
        """Losing the mark is the aim, so damage is judged on the other tokens."""
        marks = torch.tensor(self.mark_tokens, device=logits.device)
        return logits.index_fill(-1, marks, torch.finfo(logits.dtype).min / 2)

    def clamps_at(self, positions: Iterable[int], value: float = 0.0) -> dict[Neuron, float]:
        """One clamp or scale for the neurons at these flat positions."""
        return dict.fromkeys(map(self.layout.shape.neuron_at, positions), value)

    @contextmanager
    def steered(
        self, clamps: Mapping[Neuron, float], scales: Mapping[Neuron, float] | None = None
    ) -> Iterator[None]:
        with steer(self.layout, clamps, scales):
            yield


def load_subject(
    checkpoint: Checkpoint,
    marker: str = "em_dash",
    contrast: str = "comma",
    *,
    device: str = "auto",
    dtype: str = "auto",
) -> Subject:
    stored_shape(checkpoint)  # refuses what it can before the weights load
    return Subject(
        load_model(checkpoint, device=device, dtype=dtype, unpack=True), marker, contrast
    )
