"""From a position's logits and activations to the readings of the token that it decided."""

import codecs
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from emdash_guard.dial.inspection import Alternative, Setup, Token
from emdash_guard.errors import BackendError
from emdash_guard.markers.built_in import ANY_TOKEN, token_marker
from emdash_guard.markers.deciding import deciding_tokens
from emdash_guard.mining.subject import Subject
from emdash_guard.model.decoding import Observer
from emdash_guard.model.phases import Phase
from emdash_guard.model.rows import Row
from emdash_guard.steering.hooks import Reader, dial_reading

_ALTERNATIVES = 8
_DIGITS = 5


class Meter:
    """Reads the tokens of one response, in their order."""

    def __init__(self, subject: Subject, setup: Setup, reader: Reader | None) -> None:
        self._subject, self._setup, self._reader = subject, setup, reader
        self._marker = subject.markers[0]
        self._contrasts = (
            () if setup.contrast == ANY_TOKEN else token_marker(setup.contrast).spellings
        )
        self._answer: list[tuple[Token, float]] = []
        """Each token of the answer, and the probability there of the tokens that are marks."""
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def activations(self) -> Tensor:
        """Of the latest forward pass, [positions, neurons]."""
        return self._reader.activations()[0].cpu() if self._reader else torch.empty(1, 0)

    def measure(self, logits: Tensor, activations: Tensor, token: int, phase: Phase) -> Token:
        probabilities = logits.softmax(-1).cpu()
        if not (probabilities.isfinite().all() and activations.isfinite().all()):
            raise BackendError("The model's figures are NaN or infinite. Try a wider dtype.")
        best = probabilities.topk(_ALTERNATIVES)
        spelling = self._subject.vocabulary.spelling(token)
        markup = not spelling or phase is Phase.MARKUP
        text = "" if markup else self._characters.decode(spelling)
        read = Token(
            id=token,
            text=text,
            label=self._label(token),
            phase="markup" if markup else phase.value,
            wrote=self._wrote(text),
            probability=_total(probabilities, [token]),
            p_mark=self.p_mark(probabilities),
            p_contrast=_total(probabilities, self._subject.contrast_tokens),
            dial=self._dial(activations),
            alternatives=tuple(
                Alternative(label=self._label(other), probability=round(chance, _DIGITS))
                for other, chance in zip(best.indices.tolist(), best.values.tolist(), strict=True)
            ),
            activations=dict(zip(self._setup.neurons, rounded(activations), strict=True)),
        )
        if read.phase == "answer":
            self._answer.append((read, read.p_mark))
        return read

    def find_marks(self) -> None:
        """A word or a construction shows only when it is complete, so earlier tokens may change."""
        if self._marker.spellings:
            return
        deciding = set(deciding_tokens(self._marker, [token.text for token, _ in self._answer]))
        for at, (token, p_whole) in enumerate(self._answer):
            is_own = at in deciding and token.id not in self._subject.mark_tokens
            token.wrote = "mark" if at in deciding else self._wrote(token.text)
            token.p_mark = min(1.0, round(p_whole + token.probability * is_own, _DIGITS))

    def p_mark(self, probabilities: Tensor) -> float:
        return _total(probabilities, self._subject.mark_tokens)

    def _dial(self, activations: Tensor) -> float | None:
        circuit = self._setup.circuit
        if circuit is None or not self._setup.has_dial:
            return None
        return round(dial_reading(circuit, activations[: len(circuit.neurons)]).item(), _DIGITS)

    def _wrote(self, text: str) -> Literal["mark", "contrast"] | None:
        sides = (self._marker.spellings, self._contrasts)
        mark, contrast = (any(sign in text for sign in signs) for signs in sides)
        return "mark" if mark else "contrast" if contrast else None

    def _label(self, token: int) -> str:
        label = self._subject.vocabulary.label(token)
        return label or self._subject.loaded.tokenizer.decode([token]) or f"<unused {token}>"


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
        token.p_mark_sampled = meter.p_mark(probabilities[0])
        meter.find_marks()
        self._emit([token])


def rounded(values: Tensor) -> list[float]:
    return [round(value, _DIGITS) for value in values.tolist()]


def _total(probabilities: Tensor, tokens: Sequence[int]) -> float:
    return min(1.0, round(probabilities[list(tokens)].sum().item(), _DIGITS))
