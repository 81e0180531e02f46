"""`dial`: how near the model comes to the mark inside, whatever it writes."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from emdash_guard.errors import InputError
from emdash_guard.files.values import Text
from emdash_guard.gate.assertions.base import ALL, Assertion, checked_bound
from emdash_guard.gate.examiner import Examiner
from emdash_guard.gate.result import Check
from emdash_guard.model.exchange import Reading
from emdash_guard.stats.verdicts import Bound
from emdash_guard.steering.circuit import Circuit, load_circuit


class DialAssertion(Assertion):
    """Bounds the mean, over answers, of each answer's highest dial reading."""

    circuit: Text | None = None
    """A circuit file, or `demo`, to read without steering. By default, the run's own."""
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        checked_bound(self.min, self.max)
        return self

    @property
    def reading(self) -> Reading:
        return "dial"

    def own_circuit(self, folder: Path) -> Circuit | None:
        if self.circuit is None:
            return None
        circuit = load_circuit(self.circuit if self.circuit == "demo" else folder / self.circuit)
        if not circuit.has_dial:
            raise InputError("this circuit has no dial. `emdash-guard mine` calibrates one.")
        return circuit

    def checks(self, examiner: Examiner) -> list[Check]:
        return [examiner.reading("peak dial", ALL, Bound(self.min, self.max))]
