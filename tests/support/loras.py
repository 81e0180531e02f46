"""Random adapters and circuits on tiny models, and what an export of them must give."""

from dataclasses import dataclass
from pathlib import Path

import torch

from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import linear_sizes
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.export import export
from emdash_guard.steering.lora import Lora
from tests.support.tiny_models import tiny_model, tiny_tokenizer

FIXED = ("v_proj", "o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
"""The layers that `fix` changes."""
EVERY = ("_proj", "c_attn", "c_fc")


def random_lora(model, ends=FIXED, rank=3, layers=None, seed=0, size=0.1):
    """An adapter on the linear layers whose names have these ends."""
    generator, factors = torch.Generator().manual_seed(seed), {}
    for name, module in model.named_modules():
        inputs, outputs = linear_sizes(module)
        in_layers = layers is None or any(f".{layer}." in name for layer in layers)
        if inputs and name.endswith(ends) and in_layers and "vision" not in name:
            shapes = (rank, inputs), (outputs, rank)
            factors[name] = tuple(size * torch.randn(s, generator=generator) for s in shapes)
    return Lora(factors)


@dataclass
class TinyBase:
    """A tiny checkpoint in `folder`/base, whose edits are exported beside it."""

    model: object
    folder: Path

    @classmethod
    def save(cls, family, folder, **settings):
        model = tiny_model(family, **settings)
        model.save_pretrained(folder / "base")
        tiny_tokenizer(family).save_pretrained(folder / "base")
        return cls(model, folder)

    def circuit(self):
        """Mutes or scales neurons in each MLP of the top two layers, in all experts but one."""
        layout = Layout(self.model, prove=False)
        neurons = [
            {"layer": mlp.layer, "expert": expert, "index": index + (expert or 0), **change}
            for mlp in layout.mlps
            if mlp.layer >= len(layout.blocks) - 2
            for expert in (range(1, mlp.experts) if mlp.experts else [None])
            for index, change in ((3, {"clamp": 0}), (11, {"scale": -12}), (20, {"scale": 12}))
        ]
        return Circuit(model=str(self.folder / "base"), neurons=neurons)

    def export(self, name, format, lora=None, circuit=None):
        """The command that serves the export, and the edit that the export must equal."""
        source = self.folder / "base"
        if lora:
            source = self.folder / f"adapter-of-{name}"
            lora.save(source, str(self.folder / "base"))
        command = export(str(source), circuit, self.folder / name, format=format)
        neurons = circuit.edit if circuit else Edit()
        return command, Edit(neurons.clamps, neurons.scales, lora)

    @torch.no_grad()
    def logprobs(self, tokens, edit=None):
        """For the token after each of `tokens`, with the edit applied through hooks."""
        with (edit or Edit()).applied(Layout(self.model, prove=False)):
            return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)
