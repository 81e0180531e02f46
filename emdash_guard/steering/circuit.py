"""The circuit file, and whether a circuit fits a model.

A circuit is a few MLP neurons that drive a habit. Its file lists what to do to each of them, which
makes an `Edit`, and the constants of its dial.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from emdash_guard import shipped
from emdash_guard.config.markers import MarkerDefinition, carried_markers
from emdash_guard.config.yaml_file import load_yaml
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.files import write_file
from emdash_guard.markers.built_in import circuit_marker
from emdash_guard.markers.marker import Marker
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.shape import ModelShape, Neuron
from emdash_guard.steering.edit import Edit

FORMAT = 2
"""Format 2 added the keys `scale`, `other_markers` and `markers`."""


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


_Count = Annotated[int, BeforeValidator(_refuse_boolean), Field(ge=0)]
_Number = Annotated[float, BeforeValidator(_refuse_boolean)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class CircuitNeuron(_Section):
    """A neuron, what steering does to it, and its part in the dial."""

    layer: _Count
    expert: _Count | None = None
    index: _Count
    clamp: _Number = 0.0
    """The value at which the neuron is held. 0 mutes it."""
    scale: _Number | None = None
    """If given, the neuron is multiplied by this, and is not held at `clamp`."""
    at_mark: _Number | None = None
    """Its mean activation where the model chose the mark."""
    at_contrast: _Number | None = None
    """Its mean activation where the model chose the contrast."""
    push: _Number | None = None
    """Its direct effect on the mark's logit, minus that on the contrast's."""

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

    @model_validator(mode="after")
    def _has_one_change(self) -> Self:
        if self.clamp and self.scale is not None:
            raise ValueError("give a clamp or a scale, not both")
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
    """The marker that the dial reads as 1. The circuit removes it, as it does `other_markers`."""
    contrast: str = "comma"
    """What the dial reads as 0."""
    other_markers: tuple[str, ...] = ()
    markers: dict[str, MarkerDefinition] = Field(default_factory=dict)
    """The definitions of the markers that are not built in, as in a markers file."""
    shape: ModelShape | None = None
    fingerprint: str | None = None
    """A digest of the weights that the circuit was mined on."""
    neurons: Annotated[tuple[CircuitNeuron, ...], Field(min_length=1)]
    dial: Dial | None = None
    evidence: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, data: Any) -> Any:
        """Bring a circuit of an earlier format up to date, wherever it was stored."""
        version = data.get("format") if isinstance(data, dict) else None
        if type(version) is not int:
            return data
        # This is checked first, since a newer file's other keys would give misleading errors.
        if not 1 <= version <= FORMAT:
            advice = " Upgrade emdash-guard." if version > FORMAT else ""
            raise ValueError(
                f"this is circuit format {version}, and this release reads up to {FORMAT}.{advice}"
            )
        # Every key of format 1 means the same in format 2.
        return data | {"format": FORMAT}

    @field_validator("neurons")
    @classmethod
    def _listed_once(cls, neurons: tuple[CircuitNeuron, ...]) -> tuple[CircuitNeuron, ...]:
        for neuron, count in Counter(entry.neuron for entry in neurons).items():
            if count > 1:
                raise ValueError(f"{neuron} is listed {count} times")
        return neurons

    @model_validator(mode="after")
    def _definitions_are_sound(self) -> Self:
        try:
            carried_markers(self.markers)
        except InputError as error:
            raise ValueError(str(error)) from error
        return self

    @property
    def addresses(self) -> list[Neuron]:
        """Every neuron, in the file's order."""
        return [entry.neuron for entry in self.neurons]

    @property
    def edit(self) -> Edit:
        return edit_of(self.neurons)

    def find_markers(self) -> list[Marker]:
        """Every marker that the circuit removes."""
        own = carried_markers(self.markers)
        return [circuit_marker(name, own) for name in (self.marker, *self.other_markers)]

    def dial_marker(self) -> Marker:
        """The one marker that the dial reads."""
        return circuit_marker(self.marker, carried_markers(self.markers))

    @property
    def has_dial(self) -> bool:
        """Whether any neuron has the constants that a dial reading needs."""
        return any(entry.gap for entry in self.neurons)

    @property
    def dial_terms(self) -> list[tuple[float, float]]:
        """An origin and a weight for each neuron. The dial sums weight x (activation - origin)."""
        counted = sum(bool(entry.gap) for entry in self.neurons)
        return [
            (entry.at_contrast or 0.0, 1 / (entry.gap * counted)) if entry.gap else (0.0, 0.0)
            for entry in self.neurons
        ]

    def digest(self) -> str:
        """Identifies the circuit's edit and its dial, whatever its names and evidence say.

        Run records, baselines and a server's status name a circuit by this value, so it is a stored
        format: computing it differently would part them from their circuits.
        """
        rows = []
        for entry in self.neurons:
            row = [str(entry.neuron), entry.clamp, entry.at_mark, entry.at_contrast]
            rows.append(json.dumps(row if entry.scale is None else [*row, entry.scale]))
        return hashlib.sha256("\n".join(sorted(rows)).encode()).hexdigest()


def edit_of(entries: Collection[CircuitNeuron]) -> Edit:
    """What these lines of a circuit file do to a model."""
    return Edit(
        clamps={entry.neuron: entry.clamp for entry in entries if entry.scale is None},
        scales={entry.neuron: entry.scale for entry in entries if entry.scale is not None},
    )


def load_circuit(source: str | Path, folder: Path = Path()) -> Circuit:
    """Read a shipped circuit by its name, or else a file, relative to `folder`."""
    path = folder / source
    if isinstance(source, str) and (source == "demo" or not path.is_file()):
        path = shipped_circuits().get(source.casefold(), path)
    return load_yaml(path).validate(Circuit)


def shipped_circuits() -> dict[str, Path]:
    public = {path.stem: path for path in sorted((shipped.FIXTURES / "circuits").glob("*.yaml"))}
    return {"demo": shipped.FIXTURES / "demo" / "circuit.yaml", **public}


def save_circuit(circuit: Circuit, path: str | Path) -> None:
    """Write a circuit, one neuron per line. A failed write leaves an earlier file as it was."""
    write_file(Path(path), _as_yaml(circuit))


def _as_yaml(circuit: Circuit) -> str:
    lines = []
    fields = circuit.model_dump(mode="json", exclude_none=True)
    for key, value in fields.items():
        if key == "neurons":
            lines.append("neurons:")
            lines += [_neuron_line(entry) for entry in circuit.neurons]
        elif value not in ({}, []):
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


# Whether a circuit may be read on a model, and whether it may steer it.


def check_readable(circuit: Circuit, shape: ModelShape, names: Collection[str]) -> None:
    """Raise unless the circuit was made for a model of this shape, as far as can be known.

    `names` are those that the model goes by: as typed, its hub id or folder, an adapter's base.
    """
    _check_shape(circuit, _intended_shape(circuit, shape, names), shape)


def check_steerable(
    circuit: Circuit,
    shape: ModelShape,
    names: Collection[str],
    fingerprint: str,
    *,
    other_weights: bool = False,
) -> None:
    """Raise unless the circuit may steer this model. `other_weights` is the user's consent."""
    intended = _intended_shape(circuit, shape, names)
    _check_shape(circuit, intended, shape)
    if other_weights or circuit.fingerprint == fingerprint:
        return
    if circuit.fingerprint is not None:
        raise SteeringError(
            f"The circuit was mined on other weights ({circuit.model}), and its neurons may do "
            "something else here. Mine a circuit for this model, or, to steer with it anyway, "
            "add --other-weights (--emdash-other-weights in pytest)."
        )
    if intended is None:
        raise SteeringError(
            f"The circuit is for '{circuit.model}', which is not this model and cannot be found "
            "to compare shapes. If it is meant for this model, put this model's name in its "
            "`model` line."
        )


def require_steerable(
    circuit: Circuit, checkpoint: Checkpoint, *, other_weights: bool = False
) -> ModelShape:
    """`check_steerable` from a checkpoint's files, so that a misfit shows before weights load."""
    shape, fingerprint = stored_shape(checkpoint), checkpoint.fingerprint()
    check_steerable(circuit, shape, checkpoint.names, fingerprint, other_weights=other_weights)
    return shape


def stored_shape(checkpoint: Checkpoint) -> ModelShape:
    """The shape of a model whose weights are not loaded. Raises if it cannot be steered."""
    from emdash_guard.model.layout import shape_of
    from emdash_guard.model.loading import read_config

    return shape_of(read_config(checkpoint))


def _check_shape(circuit: Circuit, intended: ModelShape | None, shape: ModelShape) -> None:
    if intended is not None and intended != shape:
        raise SteeringError(
            f"The circuit is for {circuit.model} ({intended}), "
            f"but this model has another shape ({shape})."
        )
    for entry in circuit.neurons:
        shape.mlp_of(entry.neuron)


def _intended_shape(
    circuit: Circuit, shape: ModelShape, names: Collection[str]
) -> ModelShape | None:
    """The shape of the model that the circuit is for, or None if that model cannot be found.

    It is not enough that the neurons exist, since a larger model has all those of a smaller one.
    """
    if circuit.shape is not None:
        return circuit.shape
    is_checkpoint = (Path(circuit.model) / "config.json").is_file()
    if not is_checkpoint and _last_part(circuit.model) in map(_last_part, names):
        return shape
    from transformers import AutoConfig

    from emdash_guard.model.layout import shape_of

    try:
        return shape_of(AutoConfig.from_pretrained(circuit.model, trust_remote_code=False))
    except (OSError, ValueError):
        return None


def _last_part(name: str) -> str:
    return Path(name).name.casefold()
