"""Fitting an adapter from start to finish: what each round samples and trains, and the plan."""

import base64
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import torch
from safetensors.torch import load, save

from emdash_guard.errors import InputError
from emdash_guard.fitting.adapter import AdapterState, Trainer, adapted_layers
from emdash_guard.fitting.examples import Batches, Examples
from emdash_guard.fitting.loop import OUT_OF_TIME, Fitter, SavedRounds, fit_in_rounds
from emdash_guard.harm.divergence import Budget
from emdash_guard.harm.outcome import Fitted
from emdash_guard.harm.trial import Trial, TrialInputs
from emdash_guard.markers.built_in import FORMATTING
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.corpus import (
    Splits,
    TextSample,
    exchanges,
    fixing_splits,
    in_rounds,
    in_turn,
    text_splits,
)
from emdash_guard.measuring.options import Clock, FixOptions, GenerationSettings, Stage
from emdash_guard.measuring.replay import lowest_replayed
from emdash_guard.measuring.snapshots import Snapshots, TopLayers
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript, in_batches, request_for, respond
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.layout import empty_model
from emdash_guard.model.loading import read_config
from emdash_guard.model.onednn import use_onednn
from emdash_guard.model.placement import place
from emdash_guard.model.progress import announce
from emdash_guard.model.request import Request
from emdash_guard.records.prompts import Prompt
from emdash_guard.steering.lora import USUAL_RANK, Lora
from emdash_guard.steering.steering import Steering

_LEAST_RANK = 8
"""A fix leaves room for a small adapter under it, so long as it keeps this rank itself."""
_FEWEST_LAYERS = 4
_ANSWERS = 180
_LENGTHS = (0.5, 1.5, 0.125, 0.5, 0.125, 0.5, 0.5)
"""The training answers' lengths in turn, as multiples of `max_tokens`. Short ones vary more,
and the shortest are a cheap way to see many openings."""
_PASSAGES, _TASKS, _QUOTATIONS, _PHRASE_TOKENS = 48, 6, 18, 2500
"""How much of each is added with the answers of one round."""
_HELD_OUT_PROMPTS = 96
"""With fewer, most habits are too rare for their fall to be shown."""
_GPU_WORK = 4
"""A GPU samples and trains this many times as much, since that takes it little longer."""
_EXPERTS_WORK = 2
"""The same for a mixture of experts on a CPU, where only attention is adapted and learns slowly."""


@dataclass(frozen=True)
class _Round:
    steps: int
    sampling: float
    training: float
    """These two are the stages' shares of the time that is left. The verdict gets the rest."""


_ROUNDS = (_Round(70, 0.11, 0.06), _Round(80, 0.13, 0.09), _Round(190, 0.17, 0.27))
_SPARING_TEXT = _Round(70, 0, 0.2)
"""The further training of an adapter that changes documents too much. It samples nothing."""
_VERDICT_SHARE, _TIME_FOR_A_ROUND = 0.25, 1.6


class Fixer:
    """Reads the prompts and text at once, so that a mistake in them shows before a model loads."""

    def __init__(self, options: FixOptions, clock: Clock | None = None) -> None:
        self._options, self._clock = options, clock or Clock()
        self._prompts = fixing_splits(options.prompts, options.gate_prompts)
        self._text = text_splits(options.text)
        self._held_out = TrialInputs.of(
            self._prompts, self._text, options.generation, options.questions
        )
        if self._prompts.is_shipped:
            self._held_out = replace(self._held_out, prompts=self._prompts.test[:_HELD_OUT_PROMPTS])

    @property
    def held_out_prompts(self) -> Sequence[Prompt]:
        return self._held_out.prompts

    def fix(self, studied: StudiedModel, model_name: str, beside: int = 0) -> tuple[Lora, Fitted]:
        """One adapter for all of the markers. `beside` is the rank of one that it is added to."""
        rank = USUAL_RANK - beside if USUAL_RANK - beside >= _LEAST_RANK else USUAL_RANK
        fitter = AdapterFitter(studied, self._options, self._prompts, self._text, rank, self._clock)
        top = lowest_replayed(studied, fitter.top)
        trial = Trial(studied, self._held_out, self._options.budget, top, self._clock)
        steering, fitted = fit_in_rounds(fitter, trial, model_name)
        fitter.saved.forget()
        assert steering.lora
        return steering.lora, fitted


def _marked_early(passages: Sequence[TextSample], markers: Sequence[Marker]) -> list[TextSample]:
    """The kinds of text take turns, but every second passage has a mark while there are any.

    Only those show an adapter where ordinary text needs a mark.
    """
    every = list(chain.from_iterable(in_rounds(passages, 1)))
    documents = {passage: Document(passage.text) for passage in every}
    marked = in_turn([p for p in every if documents[p].count(marker)] for marker in markers)
    return list(dict.fromkeys(in_turn([marked, every])))


class AdapterFitter(Fitter):
    noun = "adapter"

    def __init__(
        self,
        studied: StudiedModel,
        options: FixOptions,
        prompts: Splits[Prompt],
        text: Splits[TextSample],
        rank: int,
        clock: Clock,
    ) -> None:
        self._studied, self._options, self._clock = studied, options, clock
        self._tasks = iter(exchanges())
        # Under a time limit, the fit may end long before it has read every passage.
        early = studied.markers if clock.is_limited else ()
        self._passages = iter(_marked_early([*text.train, *text.validation], early))
        self._prompts, self.target = [*prompts.train, *prompts.validation], options.target
        shape = studied.layout.shape
        # Where only attention is adapted, each layer holds less.
        count = options.layers or max(
            _FEWEST_LAYERS, math.ceil(shape.layers / (4 - bool(shape.experts)))
        )
        self.top = max(shape.layers - count, 0)
        self._layers = TopLayers(studied, self.top)
        modules = adapted_layers(studied, self._layers, self.top)
        self._trainer = Trainer(studied, self._layers, modules, rank)
        self._examples = Examples(studied, self._layers)
        on_cpu = _EXPERTS_WORK if shape.experts else 1
        self._work = on_cpu if studied.loaded.model.device.type == "cpu" else _GPU_WORK
        self._state = AdapterState()
        self._asked = self._extras_at = 0
        self._took, self._is_last = 0.0, False
        """The seconds that this round has taken, and whether there is no time for another."""
        self._unread: list[tuple[Transcript, Snapshots | None]] = []
        """The answers that are not among the examples yet."""
        self.saved = SavedRounds(studied, options, rank, clock.minutes, prompts, text)

    def sample(self, number: int, steering: Steering) -> Sequence[Transcript]:
        saved, clock, begun = self.saved.get(number), self._clock, time.monotonic()
        end = saved["asked"] if saved else self._asked + self._work * _ANSWERS
        requests = list(map(self._request, range(self._asked, end)))
        stage = Stage("sampling", _ROUNDS[number].sampling, number)
        answers: list[Transcript] = []
        with self._layers.recording() as recorder:
            for batch in [requests] if saved else clock.portions(stage, requests, self._least):
                answers += respond(self._studied, batch, steering, [recorder.observer])
        recorded = recorder.snapshots()
        self._unread += [(t, recorded.get(tuple(t.tokens))) for t in answers if t.answer_positions]
        self._asked += len(answers)
        if not number and not saved:
            self._read_answers()
            self._require_hazards(len(answers))
        self._took = time.monotonic() - begun
        return answers

    def fit(self, number: int, budget: Budget) -> None:
        if saved := self.saved.get(number):
            announce(f"Going on from round {number + 1} of an earlier run")
            self._restore(saved)
            return
        begun = time.monotonic()
        self._read_answers()
        self._add_extras()
        batches = self._examples.batches()
        announce(f"Round {number + 1}: training the adapter")
        this, clock = _ROUNDS[number], self._clock
        self._took += time.monotonic() - begun
        # Another round takes as long as this one, and the verdict needs its time too.
        spare = clock.seconds_left - _VERDICT_SHARE * 60 * (clock.minutes or 0)
        if clock.is_limited and spare < _TIME_FOR_A_ROUND * self._took:
            self._is_last = True
            this = replace(_ROUNDS[-1], training=max(spare / max(clock.seconds_left, 1), 0.1))
        self._train(number, this, batches, budget)

    def spare_text(self, budget: Budget) -> bool:
        """Train on, with the model's formatted answers as documents that must stay as they are.

        Ordinary text has little formatting, so an adapter may learn to drop it everywhere. Most
        adapters stay within the budget all the same, and for them this would only remove less.
        """
        formatting = [marker for marker in self._studied.markers if marker.name in FORMATTING]
        if not formatting or self._clock.seconds_left <= 0:
            return False
        number = len(_ROUNDS)
        # A run that goes on after a kill may have had time for more rounds than the first.
        if (saved := self.saved.get(number)).get("asked") == self._asked:
            self._restore(saved)
            return True
        if self._unread:  # Every round came from an earlier run.
            self._read_answers()
            self._add_extras()
        count = math.ceil(_PASSAGES * min(self._asked / _ANSWERS, self._work))
        if not (documents := self._examples.formatted_answers(formatting)[:count]):
            return False
        announce("The adapter changes ordinary text too much, so it trains on formatted documents")
        self._examples.add_text(documents)
        self._train(number, _SPARING_TEXT, self._examples.batches(), budget)
        return True

    def why_stop(self, rounds: int, budget: Budget) -> str | None:
        if rounds < len(_ROUNDS) and not self._is_last:
            return None
        if rounds < len(_ROUNDS) or self._clock.cut_short:
            return OUT_OF_TIME
        if self._state.is_at_budget:
            return (
                "it came near the damage budget on the training answers. A larger --budget would "
                "allow more"
            )
        return f"its {rounds} rounds were done. More --layers or --prompts may remove more"

    def steering(self, strength: float = 1.0) -> Steering:
        return Steering(lora=Lora(self._state.factors).scaled(strength))

    def describe(self, strength: float) -> str:
        return "The adapter" + f" at {strength:.0%} of the fitted strength" * (strength < 1)

    def finished(self, steering: Steering) -> Steering:
        vars(self).pop("_examples", None)  # The verdict needs their memory.
        return steering

    @property
    def _least(self) -> int:
        return len(next(in_batches(self._studied, range(self._work * _ANSWERS))))

    def _request(self, at: int) -> Request:
        generation, (lap, index) = self._options.generation, divmod(at, len(self._prompts))
        share = _LENGTHS[at % len(_LENGTHS)]
        # A mark at the ending shows only in an answer that is long enough to end.
        share *= 2 if share > 1 and any(m.at_ending for m in self._studied.markers) else 1
        generation = generation.but(max_tokens=math.ceil(share * generation.max_tokens))
        return request_for(self._studied, self._prompts[index], generation, lap)

    def _read_answers(self) -> None:
        """A response that came from the cache was not watched, so it is read now."""
        unread, self._unread = self._unread, []
        cached = iter(self._layers.read([t.whole_response() for t, seen in unread if seen is None]))
        snapshots = [next(cached) if seen is None else seen for _, seen in unread]
        self._examples.add_answers([answer for answer, _ in unread], snapshots)

    def _require_hazards(self, answers: int) -> None:
        if not self._examples.comes_near_marks:
            names = " or ".join(marker.name for marker in self._studied.markers)
            raise InputError(
                f"In {answers:,} answers, the model never came near writing {names}, so there is "
                "nothing to remove. Give --prompts that bring the habit out."
            )

    def _add_extras(self) -> None:
        """Add the other kinds of example, in proportion to the answers."""
        announce("Reading ordinary text, short tasks, quotations and listed phrases")
        share, self._extras_at = (self._asked - self._extras_at) / _ANSWERS, self._asked
        generation, examples = self._options.generation, self._examples
        examples.add_text(list(islice(self._passages, math.ceil(share * _PASSAGES))))
        examples.add_tasks(generation, list(islice(self._tasks, math.ceil(share * _TASKS))))
        examples.add_quotations(generation, math.ceil(share * _QUOTATIONS))
        examples.add_phrases(generation, math.ceil(share * _PHRASE_TOKENS))

    def _train(self, number: int, this: _Round, batches: Batches, budget: Budget) -> None:
        stage = Stage("training", this.training, number)
        progress = self._clock.progress(stage, self._work * this.steps)
        self._state = self._trainer.train(batches, self._state, progress, budget.limit)
        self.replacements = list(self._examples.replacements)
        self._save(number)

    def _save(self, number: int) -> None:
        tensors = {
            f"{side} {name}": factor.cpu().contiguous()
            for name, pair in self._state.factors.items()
            for side, factor in zip("AB", pair, strict=True)
        }
        details = vars(self._state) | {
            "factors": base64.b64encode(save(tensors)).decode(),
            "asked": self._asked,
            "replacements": self.replacements,
        }
        self.saved.put(number, details)

    def _restore(self, saved: Mapping[str, Any]) -> None:
        tensors = load(base64.b64decode(saved["factors"]))
        names = sorted({key.partition(" ")[2] for key in tensors})
        factors = {name: (tensors[f"A {name}"], tensors[f"B {name}"]) for name in names}
        self._state = AdapterState(factors, saved["pressure"], saved["is_at_budget"])
        self.replacements = saved["replacements"]


# The plan. Its constants come from runs on a CPU, and those for a GPU are guesses.

TOKENS_IN_A_FIT = 110_000
"""About how many tokens a model could write in the time that `fix` takes."""
_OPERATIONS_PER_WEIGHT, _OPERATIONS_PER_TOKEN = 2.45, 0.43e9
_SLOWER_WITH_EXPERTS = 1.25
"""A mixture of experts multiplies fewer rows at a time."""
_GPU_PASSES, _GPU_SECONDS_PER_LAYER = 4000, 0.002
"""A GPU's time goes mostly on starting each layer of each forward pass."""
_OTHER_GIGABYTES, _GIGABYTES_PER_ROOT_WEIGHT = 2.5, 4e-5


@dataclass(frozen=True)
class Plan:
    minutes: float
    gigabytes: float
    device: str


def plan(checkpoint: Checkpoint, options: FixOptions, *, device: str, dtype: str) -> Plan:
    """A rough estimate, from the model's size and the speed of one product. It loads no weights."""
    placement, config = place(device, dtype), read_config(checkpoint)
    model, text = empty_model(config), config.get_text_config(decoder=True)
    weights = sum(weight.numel() for weight in model.parameters())
    in_experts = sum(weight.numel() for weight in model.parameters() if weight.ndim == 3)
    experts = max((len(weight) for weight in model.parameters() if weight.ndim == 3), default=1)
    unused = in_experts * (
        1 - min((getattr(text, "num_experts_per_tok", None) or experts) / experts, 1)
    )
    length = options.generation.max_tokens / GenerationSettings.max_tokens
    tokens = TOKENS_IN_A_FIT * (1 + length) / 2
    kind: torch.dtype = getattr(torch, placement.dtype)
    if placement.kind == "cpu":
        operations = _OPERATIONS_PER_WEIGHT * (weights - unused) + _OPERATIONS_PER_TOKEN
        seconds = tokens * operations / _operations_per_second(kind)
        seconds *= _EXPERTS_WORK * _SLOWER_WITH_EXPERTS if in_experts else 1
    else:
        seconds = _GPU_PASSES * length * text.num_hidden_layers * _GPU_SECONDS_PER_LAYER
    working = _OTHER_GIGABYTES + _GIGABYTES_PER_ROOT_WEIGHT * math.sqrt(weights)
    return Plan(seconds / 60, weights * kind.itemsize / 1e9 + working, placement.device)


@torch.no_grad()
def _operations_per_second(kind: torch.dtype) -> float:
    layer, rows = torch.nn.Linear(1024, 1024, dtype=kind), torch.ones(256, 1024, dtype=kind)
    use_onednn(layer)
    times = []
    for _ in range(8):
        begun = time.perf_counter()
        layer(rows)
        times.append(time.perf_counter() - begun)
    return 2 * len(rows) * layer.weight.numel() / min(times)
