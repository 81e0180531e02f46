"""An edit: what is done to a model's weights. torch is imported only to apply one."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from emdash_guard.errors import SteeringError
from emdash_guard.model.digests import digest
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.lora import Lora

if TYPE_CHECKING:
    from emdash_guard.model.layout import Layout


@dataclass(frozen=True)
class Edit:
    """Holds some MLP neurons at a value, multiplies others, and adds a low-rank adapter.

    For example, `Edit({a: 0}, {b: 2})` mutes neuron `a` and doubles neuron `b`. An empty edit
    changes nothing.
    """

    clamps: dict[Neuron, float] = field(default_factory=dict)
    """The value at which each of these neurons is held."""
    scales: dict[Neuron, float] = field(default_factory=dict)
    """The factor by which each of these neurons is multiplied."""
    lora: Lora | None = None
    """An adapter. The neurons are changed in the model that has it."""

    def __post_init__(self) -> None:
        if both := self.clamps.keys() & self.scales.keys():
            raise SteeringError(f"Neuron {both.pop()} cannot be both clamped and scaled.")

    def __bool__(self) -> bool:
        return bool(self.clamps or self.scales or self.lora)

    @property
    def neurons(self) -> list[Neuron]:
        """Every neuron that the edit changes."""
        return [*self.clamps, *self.scales]

    def scale_and_offset(self, neuron: Neuron, strength: float = 1.0) -> tuple[float, float]:
        """The edit turns this neuron's activation into `scale * activation + offset`."""
        scale, offset = self.scales.get(neuron, 0.0), self.clamps.get(neuron, 0.0)
        return 1.0 - strength + strength * scale, strength * offset

    def digest(self) -> str:
        """Equal for edits that change a model in the same way, however they are written."""
        neurons = {str(neuron): self.scale_and_offset(neuron) for neuron in self.neurons}
        return digest([neurons, self.lora.digest()] if self.lora else neurons)

    @contextmanager
    def applied(self, layout: "Layout", strength: float = 1.0) -> Iterator[None]:
        """Apply the edit to a loaded model inside a `with` block, and leave its weights untouched.

        `strength` goes from 0 (no change) to 1. An expert's neuron is changed before its routing
        weight applies, so the change acts only on the tokens that are routed to that expert.
        Raises if a forward pass bypasses the edit, or if the model never runs inside the block.
        """
        if not 0 <= strength <= 1:
            raise SteeringError(f"The strength must be from 0 to 1, not {strength}.")
        with ExitStack() as hooks:
            if self.lora:
                hooks.enter_context(self.lora.applied(layout.model, strength))
            if self.neurons:
                hooks.enter_context(self._neurons_changed(layout, strength))
            yield

    @contextmanager
    def _neurons_changed(self, layout: "Layout", strength: float) -> Iterator[None]:
        import torch

        groups = layout.by_mlp(self.neurons)
        silent, has_run = set(groups), False

        def end_pass(*_: object) -> None:
            nonlocal has_run
            require_fired([mlp.layer for mlp in silent])
            silent.update(groups)
            has_run = True

        with ExitStack() as hooks:
            for mlp, neurons in groups.items():
                scale, offset = torch.tensor(
                    [self.scale_and_offset(n, strength) for n in neurons]
                ).T
                fired = partial(silent.discard, mlp)
                hooks.enter_context(mlp.change(neurons, scale, offset, fired))
            hooks.enter_context(layout.decoder.register_forward_hook(end_pass))
            yield
        if not has_run:
            end_pass()


def require_fired(silent_layers: Collection[int]) -> None:
    """Raise if there is any layer whose hook a forward pass did not call."""
    if silent_layers:
        raise SteeringError(
            f"The hook on layer {min(silent_layers)} did not fire. Either the model did not run, "
            "or it runs through fused or compiled code that bypasses its MLP modules."
        )
