"""How a model is steered, and reading the options with which users ask for it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from emdash_guard.errors import InputError
from emdash_guard.markers.marker import Marker
from emdash_guard.model.digests import digest
from emdash_guard.steering.circuit import Circuit, CircuitNeuron, load_circuit
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.guard.modes import parse_guard
from emdash_guard.steering.lora import Lora


@dataclass(frozen=True)
class Steering:
    """A circuit with its strength, which changes neurons, and a guard, which bans tokens."""

    circuit: Circuit | None = None
    strength: float = 1.0
    guard: str | None = None
    """One of the guard's modes."""
    other_weights: bool = False
    """The user's consent to a circuit that was mined on other weights."""
    always_on: bool = False
    """Whether a vLLM engine puts the circuit in its weights, for every request."""
    named: frozenset[str] = frozenset()
    """Which of `circuit` and `guard` the user gave. A server uses its default for the rest."""
    words: tuple[Marker, ...] = ()
    """Lists of words and phrases that the guard keeps out."""
    dial: str | None = None
    """The dial readings that a vLLM engine offers, or a request asks for: `on` or `full`."""
    lora: Lora | None = None
    """An adapter in memory. Only transformers can apply it, and `strength` scales it too."""

    @classmethod
    def parse(
        cls,
        circuit: str | None = None,
        guard: str | None = None,
        *,
        other_weights: bool = False,
        always_on: bool = False,
        words: Sequence[Marker] = (),
    ) -> "Steering":
        """Read options as typed. `circuit` is a file. For a server, it may be a strength too."""
        if always_on and circuit is None:
            raise InputError("--always-on needs a --circuit.")
        typed = {"circuit": circuit, "guard": guard}
        is_file = circuit is not None and not _is_strength(circuit)
        return cls(
            load_circuit(circuit) if circuit and is_file else None,
            1.0 if circuit is None or is_file else parse_strength(circuit, "The circuit"),
            None if guard is None else parse_guard(guard),
            other_weights=other_weights,
            always_on=always_on,
            named=frozenset(name for name, word in typed.items() if word is not None),
            words=guardable(words),
        )

    @classmethod
    def of(cls, edit: Edit, guard: str | None = None) -> "Steering":
        """Steering with an edit that comes from no circuit file."""
        entries = (
            *(CircuitNeuron(**asdict(n), clamp=clamp) for n, clamp in edit.clamps.items()),
            *(CircuitNeuron(**asdict(n), scale=scale) for n, scale in edit.scales.items()),
        )
        circuit = Circuit(model="the loaded model", neurons=entries) if entries else None
        return cls(circuit, guard=guard, lora=edit.lora or None)

    @cached_property
    def edit(self) -> Edit:
        edit = self.circuit.edit if self.circuit else Edit()
        return replace(edit, lora=self.lora) if self.lora else edit

    @property
    def guards(self) -> bool:
        return bool(self.guard or self.words)

    @cached_property
    def words_digest(self) -> str | None:
        forms = {form for m in self.words if m.phrasing for form in m.phrasing.word_list.forms}
        return digest(sorted(forms)) if forms else None

    def require_own_circuit(self) -> None:
        """Refuse on, off and a strength, which mean nothing unless a server has the circuit."""
        if "circuit" in self.named and self.circuit is None:
            raise InputError(
                "Name a circuit file. On, off and a strength are for the circuit of a running "
                "server."
            )


UNSTEERED = Steering()


def guardable(markers: Sequence[Marker]) -> tuple[Marker, ...]:
    """The same markers. Raises unless each is a plain list of words and phrases."""
    for marker in markers:
        if not (phrasing := marker.phrasing) or phrasing.patterns or phrasing.at:
            what = "counts only at an answer's edge" if phrasing and phrasing.at else "is a pattern"
            what = what if phrasing else "is no list of words"
            dashes = " Dashes have a guard of their own: ban." * marker.guarded
            raise InputError(
                f"The guard takes words and phrases, and the marker '{marker.name}' {what}. "
                f"Name only the markers that it can take, or use `emdash-guard fix`.{dashes}"
            )
    return tuple(markers)


def parse_strength(value: Any, what: str) -> float:
    text = str(int(value) if isinstance(value, bool) else value).strip().casefold()
    try:
        strength = float({"on": "1", "off": "0"}.get(text, text))
    except ValueError:
        strength = -1.0
    if not 0 <= strength <= 1:
        raise InputError(
            f"{what} must be 'on', 'off' or a strength from 0 to 1, not {value!r:.40}."
        )
    return abs(strength)  # -0.0 would get a cache of its own


def _is_strength(word: str) -> bool:
    return word.casefold() in ("on", "off") or not word.strip("-.0123456789")
