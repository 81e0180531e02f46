"""Inspecting an adapter beside its base model, with one copy of the weights in memory."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from emdash_guard.config.markers import definitions_of
from emdash_guard.dial.habits import NextTokens, habit_readings
from emdash_guard.dial.inspection import (
    InspectedPassage,
    InspectOptions,
    OtherModel,
    Setup,
    Token,
)
from emdash_guard.dial.inspector import Emit, Inspector
from emdash_guard.errors import BackendError, EmdashError
from emdash_guard.markers.built_in import BUILT_IN, usual_contrast
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.fix_record import read_fix
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.loading import (
    LoadedModel,
    attach_adapter,
    borrow_model,
    load_model,
    load_tokenizer,
)
from emdash_guard.model.request import Request
from emdash_guard.model.runner import ModelRunner
from emdash_guard.steering.steering import UNSTEERED

USUAL_HABITS = ("em_dash", "stock_words", "stock_phrases", "opener", "not_x_but_y", "bold")
_PROBE = "The rain had stopped by noon."
_TOKENS_BETWEEN_CHECKS = 64


class AdapterSwitch:
    """One model in memory, which is either the base or the base with its adapter.

    Most adapters are extra layers, which PEFT can switch off. Some also overwrite the base's own
    weights, as trained biases and PiSSA do. For those, each switch loads the other model.
    """

    def __init__(self, checkpoint: Checkpoint, device: str, dtype: str) -> None:
        self._checkpoint, self._device, self._dtype = checkpoint, device, dtype
        self._tokenizer = load_tokenizer(checkpoint)
        """The adapter's, for both models, so that they read the same tokens."""
        self._wrapper: Any = None
        self._loaded: LoadedModel | None = None
        base = self._load_base()
        owners = _owners_of_weights(base.model)
        sums, logits = _row_sums(owners), self._probe(base)
        wrapper = self._attach(base)
        # PEFT warns of some of the very adapters that this check finds.
        with warnings.catch_warnings(action="ignore"), wrapper.disable_adapter():
            same_logits = torch.allclose(self._probe(base), logits, atol=1e-4)
        self.reloads = not (same_logits and all(map(torch.equal, _row_sums(owners), sums)))

    @contextmanager
    def model(self, adapted: bool | None) -> Iterator[LoadedModel]:
        """The adapter, its base, or with None whichever is at hand.

        Keep no reference to it after the block, or a reload would hold two copies.
        """
        adapted = bool(self._wrapper) if adapted is None else adapted
        if self._loaded is None or (self.reloads and self._wrapper and not adapted):
            self._loaded = self._wrapper = None
            gc.collect()
            torch.cuda.empty_cache()
            self._loaded = self._load_base()
        if adapted and not self._wrapper:
            self._attach(self._loaded)
        with self._wrapper.disable_adapter() if self._wrapper and not adapted else nullcontext():
            yield self._loaded

    def _load_base(self) -> LoadedModel:
        base = self._checkpoint.without_adapter()
        loaded = load_model(base, device=self._device, dtype=self._dtype, unpack=True)
        return replace(loaded, tokenizer=self._tokenizer)

    def _attach(self, base: LoadedModel) -> Any:
        assert self._checkpoint.adapter
        self._loaded = None  # if this fails, the model is neither the base nor the adapter
        try:
            wrapper = attach_adapter(base.model, self._checkpoint.adapter).eval()
            borrow_model(wrapper, base.tokenizer)  # refuses an adapter that would be left out
        except EmdashError:
            raise
        except Exception as error:  # damaged files surface as almost any type
            raise BackendError(f"Cannot load {self._checkpoint.name}: {error}") from error
        self._loaded, self._wrapper = base, wrapper
        return wrapper

    @torch.no_grad()
    def _probe(self, loaded: LoadedModel) -> Tensor:
        return ModelRunner(loaded.model).prefill([tuple(self._tokenizer.encode(_PROBE))])


def _owners_of_weights(model: Any) -> list[tuple[Any, str]]:
    modules = model.modules()
    return [(one, name) for one in modules for name, _ in one.named_parameters(recurse=False)]


@torch.no_grad()
def _row_sums(owners: Sequence[tuple[Any, str]]) -> list[Tensor]:
    """A summary of each weight, small enough to keep, that shows if it is overwritten."""
    weights = (getattr(module, name) for module, name in owners)
    return [weight.sum(-1) if weight.ndim > 1 else weight.clone() for weight in weights]


class _Reading:
    """What one model made of one text."""

    def __init__(self, emit: Emit) -> None:
        self.tokens: list[Token] = []
        self.next_tokens: list[NextTokens] = []
        self._emit = emit

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def take(self, tokens: list[Token]) -> None:
        self.tokens += tokens
        self._emit(tokens)


class AdapterInspector:
    """Has a base model and its adapter answer, and has each read what the other wrote.

    Tokens are emitted as they are written, and get their `habits` and `other_model` at the end.
    Meanwhile `emit` is called with no tokens, so that it can still cancel the work.
    """

    default_edits = UNSTEERED

    def __init__(self, checkpoint: Checkpoint, options: InspectOptions) -> None:
        fix = read_fix(checkpoint.adapter)
        self._options, self._generation = options, fix.generation if fix else None
        usual = fix.find_markers() if fix else [BUILT_IN[name] for name in USUAL_HABITS]
        self._usual = options.markers or usual
        self._checkpoint = checkpoint
        self._switch = AdapterSwitch(checkpoint, options.device, options.dtype)
        self._studied: StudiedModel | None = None
        self._follow(options.marker or BUILT_IN["em_dash"], self._usual)

    def for_test(self, marker: Marker) -> "AdapterInspector":
        """Add a test's marker to the habits, unless the user chose them."""
        if not self._options.markers:
            self._follow(marker, [marker, *(one for one in self._usual if one.name != marker.name)])
        return self

    def request(self, prompt: str) -> Request:
        """A request with the system prompt and reasoning mode that the fix was fitted with."""
        with self._inspector() as inspector:
            return inspector.request(prompt, self._generation)

    def encode(self, request: Request, answer: str, reasoning: str = "") -> list[int]:
        with self._inspector() as inspector:
            return inspector.encode(request, answer, reasoning)

    def generate_both(
        self, request: Request, kept: Sequence[int], emit_before: Emit, emit_after: Emit
    ) -> None:
        """Each model goes on from the `kept` tokens, with the same random numbers."""
        before = self._run(Inspector.generate, False, request, kept, emit_before)
        after = self._run(Inspector.generate, True, request, kept, emit_after)

        def check(_: list[Token]) -> None:
            emit_after([])

        if before.ids == after.ids:
            adapter_on_before, base_on_after = after, before
        else:
            adapter_on_before = self._run(Inspector.read, True, request, before.ids, check)
            base_on_after = self._run(Inspector.read, False, request, after.ids, check)
        self._compare(before, base=before, adapter=adapter_on_before, emit=emit_after)
        self._compare(after, base=base_on_after, adapter=after, emit=emit_after)

    def read(
        self, setup: Setup, passage: InspectedPassage, tokens: Sequence[int], emit: Emit
    ) -> None:
        """Read given tokens with both models. The tokens' own readings are the adapter's."""
        adapter = self._run(Inspector.read, True, passage.request, tokens, emit)
        base = self._run(Inspector.read, False, passage.request, tokens, lambda _: emit([]))
        self._compare(adapter, base=base, adapter=adapter, emit=emit)

    def _follow(self, marker: Marker, habits: Sequence[Marker]) -> None:
        self._marker, self._habits, self._studied = marker, habits, None
        self.setup = Setup(
            model=self._options.model,
            fingerprint=self._checkpoint.fingerprint(),
            shape=None,
            marker=marker.name,
            contrast=usual_contrast(marker),
            circuit=None,
            markers=definitions_of([marker, *habits]),
            base=self._checkpoint.without_adapter().name,
            habits=tuple(habit.name for habit in habits),
        )

    @contextmanager
    def _inspector(
        self, adapted: bool | None = None, reading: _Reading | None = None
    ) -> Iterator[Inspector]:
        if self._switch.reloads:
            self._studied = None
        with self._switch.model(adapted) as loaded:
            studied = self._studied or StudiedModel(loaded, [self._marker, *self._habits])
            self._studied, self._vocabulary = studied, studied.vocabulary
            marks = {name: torch.tensor(ids).long() for name, ids in studied.tokens_of.items()}

            def keep(probabilities: Tensor, written: int) -> None:
                if reading:
                    reading.next_tokens.append(NextTokens.of(probabilities, written, marks))

            yield Inspector(MarkChoice(studied, self._marker), self._options, self.setup, keep)

    def _run(
        self,
        work: Callable[[Inspector, Setup, InspectedPassage, Sequence[int], Emit], None],
        adapted: bool,
        request: Request,
        tokens: Sequence[int],
        emit: Emit,
    ) -> _Reading:
        reading = _Reading(emit)
        with self._inspector(adapted, reading) as inspector:
            work(inspector, self.setup, InspectedPassage(request=request), tokens, reading.take)
        return reading

    def _compare(self, shown: _Reading, *, base: _Reading, adapter: _Reading, emit: Emit) -> None:
        """Complete the tokens of `shown`, which is one of the two readings of a text."""
        found = []
        for habits in habit_readings(
            self._habits, self._vocabulary, shown.tokens, base.next_tokens, adapter.next_tokens
        ):
            found.append(habits)
            if len(found) % _TOKENS_BETWEEN_CHECKS == 0:
                emit([])
        other = adapter if shown is base else base
        for token, habits, seen in zip(shown.tokens, found, other.tokens, strict=True):
            token.habits = habits
            token.other_model = OtherModel(
                probability=seen.probability, alternatives=seen.alternatives
            )
