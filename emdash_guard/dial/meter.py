"""From a local model's logits and activations to the readings of the token that they decided."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from emdash_guard.dial.describing import Describer, as_probability
from emdash_guard.dial.figures import Figures, figure_rows
from emdash_guard.dial.inspection import Setup, Token
from emdash_guard.dial.marks import MarkFinder
from emdash_guard.errors import BackendError
from emdash_guard.mining.subject import Subject
from emdash_guard.model.decoding import Observer
from emdash_guard.model.phases import Phase
from emdash_guard.model.rows import Row
from emdash_guard.steering.hooks import Reader, dial_reading


class Meter:
    """Reads the tokens of one response, in their order."""

    def __init__(self, subject: Subject, setup: Setup, reader: Reader | None) -> None:
        self._setup, self._reader = setup, reader
        self._describer = Describer(subject.vocabulary, subject.loaded.tokenizer, [*setup.neurons])
        self.mark_tokens, self._contrasts = (
            torch.tensor(ids).long() for ids in (subject.mark_tokens, subject.contrast_tokens)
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

    def rewrite(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        self._own = logits[0].clone()
        return logits

    def observe(self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[Row]) -> None:
        meter = self._meter
        token = meter.measure(self._own, meter.activations()[-1], tokens[0], rows[0].phase)
        token.p_mark_sampled = as_probability(
            probabilities[0].cpu()[meter.mark_tokens].sum().item()
        )
        meter.marks.add(token)
        self._emit([token])
