"""A loaded model together with the markers that it is studied for."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import cached_property
from pathlib import Path

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.cache import ResponseCache
from emdash_guard.backends.local import StudiedBackend, TransformersBackend
from emdash_guard.errors import SteeringError
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.marker import Marker
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.decoding import Decoder
from emdash_guard.model.layout import Layout
from emdash_guard.model.loading import LoadedModel, load_model
from emdash_guard.steering.circuit import stored_shape
from emdash_guard.steering.decoding import SteeredDecoder, tracking_name
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.steering import UNSTEERED
from emdash_guard.steering.vocabulary import read_vocabulary

_EM_DASH = (BUILT_IN["em_dash"],)
_LEAST_CACHE_BYTES = 0.8e9


class StudiedModel:
    """A model whose neurons can be read and edited, and the markers to look for in its answers."""

    def __init__(self, loaded: LoadedModel, markers: Sequence[Marker] = _EM_DASH) -> None:
        self.loaded = loaded
        loaded.model.requires_grad_(False)
        # Fitting needs memory too, so a small model's batches are kept near its own size.
        self.decoder = Decoder(loaded, cache_bytes=max(loaded.weight_bytes, _LEAST_CACHE_BYTES))
        self.vocabulary = read_vocabulary(loaded.tokenizer)
        self._look_for(markers)
        self.cache: tuple[ResponseCache, str] | None = None
        """Where its responses are kept, and a digest of all that decides them."""
        self.files: TransformersBackend | None = None
        """The gate's backend for the same checkpoint, if there is a cache to share with it."""
        self.tracked = {tracking_name(ids): ids for ids in self.tokens_of.values() if ids}
        """The sets of tokens whose probabilities are recorded as the model writes."""

    @cached_property
    def layout(self) -> Layout:
        """Raises if the neurons cannot be found. Such a model can still be evaluated."""
        return Layout(self.loaded.model)

    @cached_property
    def has_layout(self) -> bool:
        try:
            return bool(self.layout)
        except SteeringError:
            return False

    @cached_property
    def backend(self) -> StudiedBackend:
        layout = self.layout if self.has_layout else None
        return StudiedBackend(
            SteeredDecoder(self.decoder, UNSTEERED, self.tracked, layout), self.files
        )

    def edited(self, edit: Edit, strength: float = 1.0) -> AbstractContextManager[None]:
        return edit.applied(self.layout, strength) if edit else nullcontext()

    def with_markers(self, markers: Sequence[Marker]) -> "StudiedModel":
        """The same model with other markers. Their marks are counted, but not their probability."""
        other = copy(self)
        other._look_for(markers)
        return other

    def tracks(self, marker: Marker) -> bool:
        """Whether the model's responses give the expected number of this marker's marks."""
        tokens = self.tokens_of[marker.name]
        return not tokens or tracking_name(tokens) in self.tracked

    def _look_for(self, markers: Sequence[Marker]) -> None:
        self.markers = markers
        self.tokens_of = {marker.name: self.vocabulary.whole_marks(marker) for marker in markers}
        """For each marker, the tokens that are a mark wherever they stand. A pattern has none."""
        self.all_mark_tokens = sorted(set().union(*self.tokens_of.values()))


def load_studied_model(
    checkpoint: Checkpoint,
    markers: Sequence[Marker] = _EM_DASH,
    *,
    device: str = "auto",
    dtype: str = "auto",
    cache: Path | None = None,
) -> StudiedModel:
    """With `cache`, the folder of a response cache, no response is sampled twice.

    With no `markers`, the model's neurons need not be found.
    """
    if markers:
        stored_shape(checkpoint)  # refuses what it can before the weights load
    kept = files = None
    if cache:
        trusted = checkpoint.trust_remote_code
        settings = BackendSettings(
            # An adapter may name a revision of its base, so the name alone could mean other files.
            str(checkpoint.adapter or checkpoint.base),
            device=device,
            dtype=dtype,
            trust_remote_code=trusted,
            needs_readings=True,
        )
        files = TransformersBackend(settings)
        kept = ResponseCache(cache), files.identity()
    loaded = load_model(checkpoint, device=device, dtype=dtype, unpack=True)
    studied = StudiedModel(loaded, markers)
    studied.cache, studied.files = kept, files
    return studied
