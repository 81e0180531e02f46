"""The model under study, and the habits that it is studied for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.local import TransformersBackend
from emdash_guard.errors import InputError
from emdash_guard.gate.cache import ResponseCache
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.marker import Marker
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
_EM_DASH = (BUILT_IN["em_dash"],)


class Subject:
    """The dial, the gap and the push are those of the first marker."""

    def __init__(
        self, loaded: LoadedModel, markers: Sequence[Marker] = _EM_DASH, contrast: str = "comma"
    ) -> None:
        self.loaded = loaded
        self.markers, self.marker, self.contrast = markers, markers[0].name, contrast
        self.layout = Layout(loaded.model.requires_grad_(False))
        self.decoder = Decoder(loaded)
        self.vocabulary = read_vocabulary(loaded.tokenizer)
        self.tokens_of = {marker.name: self.vocabulary.whole_marks(marker) for marker in markers}
        """Those that are a mark wherever they stand. A construction has none."""
        self.mark_tokens = self.tokens_of[self.marker]
        self.all_mark_tokens = sorted(set().union(*self.tokens_of.values()))
        self.contrast_tokens = self.vocabulary.contrast_tokens(contrast, self.mark_tokens)
        if not self.contrast_tokens:
            raise InputError(
                f"The marker '{self.marker}' cannot be its own contrast, '{contrast}'."
            )
        self.cache: tuple[ResponseCache, str] | None = None
        """Where its responses are kept, and a digest of all that decides them."""

    @cached_property
    def push(self) -> Tensor:
        """Every neuron's, in the order of `ModelShape.position`. 0 if no token is a mark."""
        return self.push_towards(self.mark_tokens)

    def push_towards(self, tokens: Sequence[int]) -> Tensor:
        if not tokens:
            return torch.zeros(self.layout.shape.size)
        text = self.loaded.tokenizer.encode(_PLAIN_TEXT)
        return measure_push(self.layout, text, tokens, self.contrast_tokens)

    def log_odds(self, logits: Tensor) -> Tensor:
        """Of the first marker against every other token, at each position."""
        marks = logits[..., self.mark_tokens].logsumexp(-1)
        columns = torch.tensor(self.mark_tokens, dtype=torch.long, device=logits.device)
        return marks - logits.index_fill(-1, columns, torch.finfo(logits.dtype).min / 2).logsumexp(
            -1
        )

    def clamps_at(self, positions: Iterable[int], value: float = 0.0) -> dict[Neuron, float]:
        """One clamp or scale for the neurons at these flat positions."""
        return dict.fromkeys(map(self.layout.shape.neuron_at, positions), value)

    @contextmanager
    def steered(
        self,
        clamps: Mapping[Neuron, float],
        scales: Mapping[Neuron, float] | None = None,
        strength: float = 1.0,
    ) -> Iterator[None]:
        if not (clamps or scales):
            yield
            return
        with steer(self.layout, clamps, scales, strength):
            yield


def load_subject(
    checkpoint: Checkpoint,
    markers: Sequence[Marker] = _EM_DASH,
    contrast: str = "comma",
    *,
    device: str = "auto",
    dtype: str = "auto",
    cache: Path | None = None,
) -> Subject:
    """With `cache`, the folder of a response cache, no response is sampled twice."""
    stored_shape(checkpoint)  # refuses what it can before the weights load
    kept = None
    if cache:
        trusted = checkpoint.trust_remote_code
        settings = BackendSettings(
            checkpoint.name, device=device, dtype=dtype, trust_remote_code=trusted
        )
        kept = ResponseCache(cache), TransformersBackend(settings).identity()
    loaded = load_model(checkpoint, device=device, dtype=dtype, unpack=True)
    subject = Subject(loaded, markers, contrast)
    subject.cache = kept
    return subject
