"""The circuit file: a few neurons, their clamps, and the constants of the dial."""

import hashlib
import json
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from emdash_guard import shipped
from emdash_guard.files.destination import write_file
from emdash_guard.files.yaml_file import load_yaml
from emdash_guard.model.shape import ModelShape, Neuron

FORMAT = 1


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


_Count = Annotated[int, BeforeValidator(_refuse_boolean), Field(ge=0)]
_Number = Annotated[float, BeforeValidator(_refuse_boolean)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class CircuitNeuron(_Section):
    """A neuron, the value that steering holds it at, and its part in the dial."""

    layer: _Count
    expert: _Count | None = None
    index: _Count
    clamp: _Number = 0.0
    at_mark: _Number | None = None
    """Its mean activation where the model chose the mark."""
    at_contrast: _Number | None = None
    """Its mean activation where the model chose the contrast."""
    push: _Number | None = None

    @property
    def neuron(self) -> Neuron:
        return Neuron(self.layer, self.index, self.expert)

    @property
    def gap(self) -> float | None:
        if self.at_mark is None or self.at_contrast is None:
            return None
        return self.at_mark - self.at_contrast

    @model_validator(mode="after")
    def _means_come_together(self) -> Self:
        if (self.at_mark is None) != (self.at_contrast is None):
            raise ValueError("give both at_mark and at_contrast, or neither")
        return self


class Dial(_Section):
    """The mark is unlikely below `low` and likely above `high`."""

    low: _Number
    high: _Number
    auc: Annotated[_Number, Field(ge=0, le=1)] | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high:
            raise ValueError("low must not exceed high")
        return self


class Circuit(_Section):
    """A circuit file's content."""

    format: _Count = FORMAT
    model: Annotated[str, Field(min_length=1)]
    marker: str = "em_dash"
    contrast: str = "comma"
    shape: ModelShape | None = None
    fingerprint: str | None = None
    neurons: Annotated[tuple[CircuitNeuron, ...], Field(min_length=1)]
    dial: Dial | None = None
    evidence: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _known_format(cls, data: Any) -> Any:
        # Checked first, since a newer file's other keys would give misleading errors.
        version = data.get("format", FORMAT) if isinstance(data, dict) else FORMAT
        if isinstance(version, int) and version != FORMAT:
            advice = " Upgrade emdash-guard." if version > FORMAT else ""
            raise ValueError(
                f"this is circuit format {version}, and this release reads format {FORMAT}.{advice}"
            )
        return data

    @field_validator("neurons")
    @classmethod
    def _listed_once(cls, neurons: tuple[CircuitNeuron, ...]) -> tuple[CircuitNeuron, ...]:
        for neuron, count in Counter(entry.neuron for entry in neurons).items():
            if count > 1:
                raise ValueError(f"{neuron} is listed {count} times")
        return neurons

    @property
    def clamps(self) -> dict[Neuron, float]:
        """Each neuron's clamp, in the file's order."""
        return {entry.neuron: entry.clamp for entry in self.neurons}

    @property
    def has_dial(self) -> bool:
        """Whether any neuron has the constants that a dial reading needs."""
        return any(entry.gap for entry in self.neurons)

    def digest(self) -> str:
        """A hash of all that decides steering and readings. Names and evidence are left out."""
        rows = sorted(
            json.dumps([str(entry.neuron), entry.clamp, entry.at_mark, entry.at_contrast])
            for entry in self.neurons
        )
        return hashlib.sha256("\n".join(rows).encode()).hexdigest()


def load_circuit(source: str | Path) -> Circuit:
    """Read a circuit file. The name "demo" is the shipped circuit of the demo model."""
    path = shipped.FIXTURES / "demo" / "circuit.yaml" if source == "demo" else Path(source)
    return load_yaml(path).validate(Circuit)


def save_circuit(circuit: Circuit, path: str | Path) -> None:
    """Write a circuit, one neuron a line. A failed write leaves an earlier file as it was."""
    write_file(Path(path), _as_yaml(circuit))


def _as_yaml(circuit: Circuit) -> str:
    lines = []
    for key, value in circuit.model_dump(mode="json", exclude_none=True).items():
        if key == "neurons":
            lines.append("neurons:")
            lines += [_neuron_line(entry) for entry in circuit.neurons]
        elif value != {}:
            lines.append(_dump({key: value}, flow=None if isinstance(value, dict) else False))
    return "\n".join(lines) + "\n"


def _neuron_line(entry: CircuitNeuron) -> str:
    return f"  - {_dump(entry.model_dump(exclude_defaults=True), flow=True)}  # {entry.neuron}"


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as 12e5, which PyYAML leaves bare and our reader takes for a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+.]*\d"), list("-+.0123456789")
)


def _dump(data: dict[str, Any], flow: bool | None) -> str:
    text = yaml.dump(
        data,
        Dumper=_Dumper,
        default_flow_style=flow,
        sort_keys=False,
        allow_unicode=True,
        width=1000,
    )
    return text.removesuffix("\n")
