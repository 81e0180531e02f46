"""Running a local model for an inspection."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from emdash_guard.config.markers import definitions_of
from emdash_guard.dial.inspection import (
    Contribution,
    InspectedPassage,
    InspectOptions,
    InstructionResult,
    MarkFinder,
    Setup,
    Token,
    instructed,
)
from emdash_guard.dial.readings import (
    TokenDescriber,
    TokenProbabilities,
    as_probability,
    probability_rows,
    rounded,
)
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

Listener = Callable[[Tensor, int], None]
"""A callback that gets the probabilities at each position, and the token that was written."""


class TokenReader:
    """Turns logits and activations into a `Token`. Give it the tokens of one response in order."""

    def __init__(
        self, choice: MarkChoice, setup: Setup, reader: Reader | None, listener: Listener | None
    ) -> None:
        studied = choice.studied
        self._setup, self._reader, self._listener = setup, reader, listener
        self._describer = TokenDescriber(
            studied.vocabulary, studied.loaded.tokenizer, [*setup.neurons]
        )
        self.mark_tokens, self._contrasts = (
            torch.tensor(ids).long() for ids in (choice.mark_tokens, choice.contrast_tokens)
        )
        self.marks = MarkFinder(setup)

    def activations(self) -> Tensor:
        """The activations of the latest forward pass, as [positions, neurons]."""
        return self._reader.activations()[0].cpu() if self._reader else torch.empty(1, 0)

    def measure(self, logits: Tensor, activations: Tensor, token: int, phase: Phase) -> Token:
        """The token with its readings. `marks.add` decides afterwards whether it is a mark."""
        probabilities = logits.float().softmax(-1).cpu()
        if not (probabilities.isfinite().all() and activations.isfinite().all()):
            raise BackendError("The model's output is NaN or infinite. Try --dtype float32.")
        if self._listener:
            self._listener(probabilities, token)
        written = torch.tensor([token])
        [row] = probability_rows(probabilities[None], written, self.mark_tokens, self._contrasts)
        return Token(
            **self._describer.brief_fields(token, phase, self._dial(activations)),
            **self._describer.full_fields(
                token, TokenProbabilities.of(row.tolist()), activations.tolist()
            ),
            wrote=None,
        )

    def _dial(self, activations: Tensor) -> float | None:
        circuit = self._setup.circuit
        if circuit is None or not self._setup.has_dial:
            return None
        return dial_reading(circuit, activations[: len(circuit.neurons)]).item()


class TokenStreamer(Observer):
    """Emits each token of one sequence as it is sampled. It must come before the guard."""

    def __init__(self, reader: TokenReader, emit: Callable[[list[Token]], None]) -> None:
        self._reader, self._emit = reader, emit
        self._own = torch.empty(0)

    def rewrite(self, logits: Tensor, rows: Sequence[DecodingSequence]) -> Tensor:
        self._own = logits[0].clone()
        return logits

    def observe(
        self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[DecodingSequence]
    ) -> None:
        reader = self._reader
        token = reader.measure(self._own, reader.activations()[-1], tokens[0], rows[0].phase)
        token.p_mark_sampled = as_probability(
            probabilities[0].cpu()[reader.mark_tokens].sum().item()
        )
        reader.marks.add(token)
        self._emit([token])


Emit = Callable[[list[Token]], None]
"""A callback that gets tokens as soon as they are read. It can raise to cancel the work."""

MOST_TOKENS = 20_000
_TOKENS_A_PASS = 64
_MOST_CHARACTERS_A_TOKEN = 50


class Inspector:
    """It puts hooks on the model while it works, so make only one call at a time."""

    default_edits = UNSTEERED

    def __init__(
        self,
        choice: MarkChoice,
        options: InspectOptions,
        setup: Setup | None = None,
        listener: Listener | None = None,
    ) -> None:
        self._choice, self._studied, self._options = choice, choice.studied, options
        self._listener = listener
        self._guards: dict[str, Callable[[], Observer]] = {}
        self.setup = setup or self._first_setup()

    @cached_property
    def _push(self) -> Tensor:
        return self._choice.push

    def for_test(self, marker: Marker) -> "Inspector":
        """An inspector for a test's marker. The em dash's dial is kept for a test of all dashes."""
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

    def request(self, prompt: str, generation: GenerationSettings | None = None) -> Request:
        """By default, it has the system prompt and reasoning mode that the circuit was mined in."""
        options, circuit = self._options, self._options.circuit
        usual = GenerationSettings.of(circuit) if circuit else GenerationSettings()
        generation = (generation or usual).but(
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

    def read(
        self, setup: Setup, passage: InspectedPassage, tokens: Sequence[int], emit: Emit
    ) -> None:
        """Read given tokens as the response to the passage's request, under its edits."""
        with self._token_reader(setup, passage.edits) as reader:
            # The reasoning is given, so no budget may close it part way.
            request = replace(passage.request, reasoning_tokens=len(tokens) + 1)
            self._read(reader, self._studied.decoder.begin(request), tokens, emit)

    def generate(
        self, setup: Setup, passage: InspectedPassage, kept: Sequence[int], emit: Emit
    ) -> None:
        """Read the `kept` tokens and generate the rest, with the same random numbers as before."""
        request, mode = passage.request, passage.edits.guard
        if len(kept) >= request.max_tokens:
            request = replace(request, max_tokens=len(kept) + request.max_tokens)
        if mode and mode not in self._guards:
            self._guards[mode] = guarding(self._studied.loaded, mode, bare=True)
        row = self._studied.decoder.begin(request)
        with self._token_reader(setup, passage.edits) as reader:
            self._read(reader, row, kept, emit)
            guard = [self._guards[mode]()] if mode else []
            self._studied.decoder.resume(row, Together([TokenStreamer(reader, emit), *guard]))

    @torch.inference_mode()
    def replay(
        self, setup: Setup, passage: InspectedPassage, position: int, name: str, instruction: str
    ) -> InstructionResult:
        """The readings at one token, as they would be if the prompt ended with this instruction."""
        row = self._studied.decoder.begin(instructed(passage, setup.followed, instruction))
        *written, token = passage.ids[: position + 1]
        with self._token_reader(setup, passage.edits) as reader:
            logits = ModelRunner(self._studied.loaded.model).prefill(
                [self._within_context(row, written)]
            )
            read = reader.measure(logits[0], reader.activations()[-1], token, row.phase)
        return InstructionResult(
            name=name,
            instruction=instruction,
            dial=read.dial,
            p_mark=read.p_mark,
            likeliest=read.alternatives[0].label,
        )

    def other_neurons(
        self, setup: Setup, passage: InspectedPassage, position: int, count: int = 20
    ) -> list[Contribution]:
        """The unlisted neurons with the largest activation times push at one token."""
        studied, shape = self._studied, self._studied.layout.shape
        tokens = self._within_context(
            studied.decoder.begin(passage.request), passage.ids[:position]
        )
        with self._token_reader(setup, passage.edits):
            activations = mean_activations(studied, [Excerpt(tokens, [len(tokens) - 1])])
        if not self._choice.mark_tokens:
            # No single token is the mark, so measure the push towards the token that was written.
            self._push = self._choice.push_towards([passage.ids[position]])
        strength = (activations * self._push).abs()
        best = strength.topk(min(count + len(setup.neurons), len(strength))).indices.tolist()
        ranked = [
            Contribution(self._entry(shape.neuron_at(at)), activations[at].item()) for at in best
        ]
        return [found for found in ranked if found.name not in setup.neurons][:count]

    @torch.inference_mode()
    def activations(self, setup: Setup, passage: InspectedPassage, name: str) -> list[float]:
        """One neuron's activation at each token, for a neuron added after they were read."""
        row = self._studied.decoder.begin(passage.request)
        with self._token_reader(setup, passage.edits) as reader:
            ModelRunner(self._studied.loaded.model).prefill(
                [self._within_context(row, passage.ids[:-1])]
            )
            values = reader.activations()[len(row.prompt.tokens) - 1 :]
        return rounded(values[: len(passage.tokens), list(setup.neurons).index(name)].tolist())

    @torch.inference_mode()
    def _read(
        self, reader: TokenReader, row: DecodingSequence, tokens: Sequence[int], emit: Emit
    ) -> None:
        """Read a few tokens at a time, since the logits of all of them can take gigabytes."""
        if not tokens:
            return
        fed, runner = (
            self._within_context(row, tokens[:-1]),
            ModelRunner(self._studied.loaded.model),
        )
        start = len(row.prompt.tokens)
        logits, done = runner.prefill([fed[:start]]), 0
        while True:
            read = []
            activations = reader.activations()[-len(logits) :].expand(len(logits), -1)
            for figures in zip(logits, activations, tokens[done:], strict=False):
                read.append(reader.measure(*figures, row.phase))
                row.keep(read[-1].id)
            reader.marks.add(*read)
            emit(read)
            done += len(read)
            if done == len(tokens):
                return
            logits = runner.extend(fed[start + done - 1 :][:_TOKENS_A_PASS])

    def _within_context(self, row: DecodingSequence, written: Sequence[int]) -> tuple[int, ...]:
        loaded, tokens = self._studied.loaded, (*row.prompt.tokens, *written)
        if loaded.context and len(tokens) > loaded.context:
            raise InputError(f"That is more than the model's context of {loaded.context:,} tokens.")
        return tokens

    @contextmanager
    def _token_reader(self, setup: Setup, steering: Steering) -> Iterator[TokenReader]:
        studied, entries = self._studied, setup.neurons
        with ExitStack() as hooks:
            neurons = [entry.neuron for entry in entries.values()]
            reader = hooks.enter_context(Reader(studied.layout, neurons)) if neurons else None
            if steering.edit:
                self._require_steerable(setup)
                hooks.enter_context(steering.edit.applied(studied.layout))
            yield TokenReader(self._choice, setup, reader, self._listener)

    def _require_steerable(self, setup: Setup) -> None:
        if setup.circuit and not self._options.other_weights:
            loaded, shape = self._studied.loaded, self._studied.layout.shape
            check_steerable(setup.circuit, shape, loaded.names, loaded.fingerprint)

    def _first_setup(self) -> Setup:
        studied, options, circuit = self._studied, self._options, self._options.circuit
        if circuit:
            neurons = tuple(
                entry.model_copy(update={"push": self._entry(entry.neuron).push})
                if self._choice.mark_tokens or circuit.marker != self._choice.marker.name
                else entry
                for entry in circuit.neurons
            )
            # With --other-weights, a circuit that the user saves belongs to these weights.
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
