"""Running the model for an inspection. Its hooks are on the model, so make one call at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial

import torch
from torch import Tensor

from emdash_guard.config.markers import definitions_of
from emdash_guard.dial.inspection import (
    Contribution,
    InspectOptions,
    Instructed,
    MarkFinder,
    ReadPassage,
    Setup,
    Token,
    instructed,
)
from emdash_guard.dial.readings import Describer, Figures, as_probability, figure_rows, rounded
from emdash_guard.errors import BackendError, InputError
from emdash_guard.markers.built_in import usual_contrast
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.replay import Excerpt, mean_activations
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import request_for
from emdash_guard.model.decoding import Observer
from emdash_guard.model.phases import Phase
from emdash_guard.model.request import Request
from emdash_guard.model.runner import ModelRunner
from emdash_guard.model.sequence import DecodingSequence
from emdash_guard.model.shape import Neuron
from emdash_guard.records.prompts import Prompt
from emdash_guard.steering.circuit import CircuitNeuron, check_steerable
from emdash_guard.steering.decoding import Together, guarding
from emdash_guard.steering.hooks import Reader, dial_reading
from emdash_guard.steering.steering import UNSTEERED, Steering

# From a local model's logits and activations to the readings of the token that they decided.


class Meter:
    """Reads the tokens of one response, in their order."""

    def __init__(self, choice: MarkChoice, setup: Setup, reader: Reader | None) -> None:
        studied = choice.studied
        self._setup, self._reader = setup, reader
        self._describer = Describer(studied.vocabulary, studied.loaded.tokenizer, [*setup.neurons])
        self.mark_tokens, self._contrasts = (
            torch.tensor(ids).long() for ids in (choice.mark_tokens, choice.contrast_tokens)
        )
        self.marks = MarkFinder(setup)

    def activations(self) -> Tensor:
        """Of the latest forward pass, [positions, neurons]."""
        return self._reader.activations()[0].cpu() if self._reader else torch.empty(1, 0)

    def measure(self, logits: Tensor, activations: Tensor, token: int, phase: Phase) -> Token:
        """Whether it is a mark is for `marks` to say."""
        probabilities = logits.float().softmax(-1).cpu()
        if not (probabilities.isfinite().all() and activations.isfinite().all()):
            raise BackendError("The model's figures are NaN or infinite. Try a wider dtype.")
        written = torch.tensor([token])
        [row] = figure_rows(probabilities[None], written, self.mark_tokens, self._contrasts)
        return Token(
            **self._describer.briefly(token, phase, self._dial(activations)),
            **self._describer.in_full(token, Figures.of(row.tolist()), activations.tolist()),
            wrote=None,
        )

    def _dial(self, activations: Tensor) -> float | None:
        circuit = self._setup.circuit
        if circuit is None or not self._setup.has_dial:
            return None
        return dial_reading(circuit, activations[: len(circuit.neurons)]).item()


class Streaming(Observer):
    """Hands over each token of a single row as it is drawn. Put it ahead of the guard."""

    def __init__(self, meter: Meter, emit: Callable[[list[Token]], None]) -> None:
        self._meter, self._emit = meter, emit
        self._own = torch.empty(0)

    def rewrite(self, logits: Tensor, rows: Sequence[DecodingSequence]) -> Tensor:
        self._own = logits[0].clone()
        return logits

    def observe(
        self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[DecodingSequence]
    ) -> None:
        meter = self._meter
        token = meter.measure(self._own, meter.activations()[-1], tokens[0], rows[0].phase)
        token.p_mark_sampled = as_probability(
            probabilities[0].cpu()[meter.mark_tokens].sum().item()
        )
        meter.marks.add(token)
        self._emit([token])


# Running the model for an inspection. Its hooks are on the model, so make one call at a time.

Emit = Callable[[list[Token]], None]
"""Gets tokens as soon as they are read. To cancel, it raises."""

MOST_TOKENS = 20_000
_TOKENS_A_PASS = 64
_MOST_CHARACTERS_A_TOKEN = 50


class Inspector:
    usual_edits = UNSTEERED

    def __init__(self, choice: MarkChoice, options: InspectOptions) -> None:
        self._choice, self._studied, self._options = choice, choice.studied, options
        self._push = choice.push
        self._guards: dict[str, Callable[[], Observer]] = {}
        self.setup = self._first_setup()

    def for_test(self, marker: Marker) -> "Inspector":
        """One that follows a test's marker. A dash's dial also serves a test of all dashes."""
        circuit, now = self._options.circuit, self._choice.marker
        contrast = usual_contrast(marker)
        if circuit:
            own = circuit.dial_marker()
            others = [other.name for other in marker.substitutes]
            covered = own.guarded and marker.guarded and own.name not in others
            if covered or (own.name, own.fingerprint) == (marker.name, marker.fingerprint):
                marker, contrast = own, circuit.contrast
        if self._options.marker or (now.name, now.fingerprint) == (marker.name, marker.fingerprint):
            return self
        studied = StudiedModel(self._studied.loaded, [marker])
        return Inspector(MarkChoice(studied, marker, contrast), self._options)

    def request(self, prompt: str) -> Request:
        """With the system prompt and the reasoning that the circuit was mined under."""
        options, circuit = self._options, self._options.circuit
        generation = GenerationSettings.of(circuit) if circuit else GenerationSettings()
        generation = generation.but(
            max_tokens=options.max_tokens,
            system=options.system,
            reasoning_effort=options.reasoning_effort,
        )
        request = request_for(self._studied, Prompt(prompt=prompt), generation)
        return replace(request, sampling=options.sampling, seed=options.seed)

    def encode(self, request: Request, answer: str, reasoning: str = "") -> list[int]:
        """The tokens of a response with this answer and reasoning."""
        loaded, row = self._studied.loaded, self._studied.decoder.begin(request)
        room = min(MOST_TOKENS, (loaded.context or 2 * MOST_TOKENS) - len(row.prompt.tokens))
        encode = partial(
            loaded.tokenizer.encode,
            add_special_tokens=False,
            split_special_tokens=True,
            verbose=False,
        )
        if len(answer) <= room * _MOST_CHARACTERS_A_TOKEN:
            # A server may have reasoned for longer than there is room for here.
            for thought in (reasoning, ""):
                if len(tokens := row.lead_in(encode(thought)) + encode(answer)) <= room:
                    return list(tokens)
        raise InputError(f"This text is too long: there is room for {room:,} tokens of it.")

    def read(self, setup: Setup, passage: ReadPassage, tokens: Sequence[int], emit: Emit) -> None:
        """Read given tokens as the response to the passage's request, under its edits."""
        with self._metered(setup, passage.edits) as meter:
            # The reasoning is given, so no budget may close it part way.
            request = replace(passage.request, reasoning_tokens=len(tokens) + 1)
            self._read(meter, self._studied.decoder.begin(request), tokens, emit)

    def generate(self, setup: Setup, passage: ReadPassage, kept: Sequence[int], emit: Emit) -> None:
        """Read the `kept` tokens, and generate the rest. Each position keeps its random number."""
        request, mode = passage.request, passage.edits.guard
        if len(kept) >= request.max_tokens:
            request = replace(request, max_tokens=len(kept) + request.max_tokens)
        if mode and mode not in self._guards:
            self._guards[mode] = guarding(self._studied.loaded, mode, bare=True)
        row = self._studied.decoder.begin(request)
        with self._metered(setup, passage.edits) as meter:
            self._read(meter, row, kept, emit)
            guard = [self._guards[mode]()] if mode else []
            self._studied.decoder.resume(row, Together([Streaming(meter, emit), *guard]))

    @torch.inference_mode()
    def replay(
        self, setup: Setup, passage: ReadPassage, position: int, name: str, instruction: str
    ) -> Instructed:
        """The decision on one token, had the prompt ended with this instruction."""
        row = self._studied.decoder.begin(instructed(passage, setup.followed, instruction))
        *written, token = passage.ids[: position + 1]
        with self._metered(setup, passage.edits) as meter:
            logits = ModelRunner(self._studied.loaded.model).prefill([self._fitting(row, written)])
            read = meter.measure(logits[0], meter.activations()[-1], token, row.phase)
        return Instructed(
            name=name,
            instruction=instruction,
            dial=read.dial,
            p_mark=read.p_mark,
            likeliest=read.alternatives[0].label,
        )

    def outsiders(
        self, setup: Setup, passage: ReadPassage, position: int, count: int = 20
    ) -> list[Contribution]:
        """The neurons not yet read that pull hardest on one token, by activation x push."""
        studied, shape = self._studied, setup.shape
        tokens = self._fitting(studied.decoder.begin(passage.request), passage.ids[:position])
        with self._metered(setup, passage.edits):
            activations = mean_activations(studied, [Excerpt(tokens, [len(tokens) - 1])])
        if not self._choice.mark_tokens:
            # No token is the mark by itself, so the pull is towards the one that was written.
            self._push = self._choice.push_towards([passage.ids[position]])
        strength = (activations * self._push).abs()
        best = strength.topk(min(count + len(setup.neurons), len(strength))).indices.tolist()
        ranked = [
            Contribution(self._entry(shape.neuron_at(at)), activations[at].item()) for at in best
        ]
        return [found for found in ranked if found.name not in setup.neurons][:count]

    @torch.inference_mode()
    def activations(self, setup: Setup, passage: ReadPassage, name: str) -> list[float]:
        """One neuron's activation at each token, for a neuron added after they were read."""
        row = self._studied.decoder.begin(passage.request)
        with self._metered(setup, passage.edits) as meter:
            ModelRunner(self._studied.loaded.model).prefill([self._fitting(row, passage.ids[:-1])])
            values = meter.activations()[len(row.prompt.tokens) - 1 :]
        return rounded(values[: len(passage.tokens), list(setup.neurons).index(name)].tolist())

    @torch.inference_mode()
    def _read(self, meter: Meter, row: DecodingSequence, tokens: Sequence[int], emit: Emit) -> None:
        """A few tokens at a time, since all their logits at once can take gigabytes."""
        if not tokens:
            return
        fed, runner = self._fitting(row, tokens[:-1]), ModelRunner(self._studied.loaded.model)
        start = len(row.prompt.tokens)
        logits, done = runner.prefill([fed[:start]]), 0
        while True:
            read = []
            activations = meter.activations()[-len(logits) :].expand(len(logits), -1)
            for figures in zip(logits, activations, tokens[done:], strict=False):
                read.append(meter.measure(*figures, row.phase))
                row.keep(read[-1].id)
            meter.marks.add(*read)
            emit(read)
            done += len(read)
            if done == len(tokens):
                return
            logits = runner.extend(fed[start + done - 1 :][:_TOKENS_A_PASS])

    def _fitting(self, row: DecodingSequence, written: Sequence[int]) -> tuple[int, ...]:
        loaded, tokens = self._studied.loaded, (*row.prompt.tokens, *written)
        if loaded.context and len(tokens) > loaded.context:
            raise InputError(f"That is more than the model's context of {loaded.context:,} tokens.")
        return tokens

    @contextmanager
    def _metered(self, setup: Setup, steering: Steering) -> Iterator[Meter]:
        studied, entries = self._studied, setup.neurons
        with ExitStack() as hooks:
            neurons = [entry.neuron for entry in entries.values()]
            reader = hooks.enter_context(Reader(studied.layout, neurons)) if neurons else None
            if steering.edit:
                self._require_steerable(setup)
                hooks.enter_context(steering.edit.applied(studied.layout))
            yield Meter(self._choice, setup, reader)

    def _require_steerable(self, setup: Setup) -> None:
        if setup.circuit and not self._options.other_weights:
            loaded = self._studied.loaded
            check_steerable(setup.circuit, setup.shape, loaded.names, loaded.fingerprint)

    def _first_setup(self) -> Setup:
        studied, options, circuit = self._studied, self._options, self._options.circuit
        if circuit:
            neurons = tuple(
                entry.model_copy(update={"push": self._entry(entry.neuron).push})
                if self._choice.mark_tokens or circuit.marker != self._choice.marker.name
                else entry
                for entry in circuit.neurons
            )
            # With consent, the circuit that gets saved is one for these weights.
            weights = {"model": options.model, "fingerprint": studied.loaded.fingerprint}
            adopted = weights if options.other_weights else {}
            circuit = circuit.model_copy(update={"neurons": neurons, **adopted})
        return Setup(
            model=options.model,
            fingerprint=studied.loaded.fingerprint,
            shape=studied.layout.shape,
            marker=self._choice.marker.name,
            contrast=self._choice.contrast,
            circuit=circuit,
            markers=definitions_of([self._choice.marker]),
        )

    def _entry(self, neuron: Neuron) -> CircuitNeuron:
        push = self._push[self._studied.layout.shape.position(neuron)].item()
        return CircuitNeuron(**asdict(neuron), push=float(f"{push:.4g}"))
