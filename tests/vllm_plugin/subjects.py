"""Tiny models with a circuit, and what transformers says that they should compute."""

import json
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from emdash_guard.model.layout import Layout
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.guard.drafts import Draft, joined_words
from emdash_guard.steering.guard.runner import PENALTY, Guard
from emdash_guard.steering.hooks import Reader, dial_reading
from emdash_guard.steering.vocabulary import read_vocabulary
from tests.support.tiny_models import (
    VOCAB_SIZE,
    save_tiny_model,
    tiny_model,
    tiny_tokenizer,
)


class Guarded(NamedTuple):
    tokens: list
    rulings: list
    """For each token, the guard's state and the tokens that it avoided."""
    rewinds: int


@dataclass
class ReferenceModel:
    folder: Path
    model: Any
    tokenizer: Any
    circuit: Circuit
    adapters: dict = field(default_factory=dict)

    def add_adapter(self, name, folder, **settings):
        """Save a random LoRA with PEFT. Returns the model that has it, with the LoRA's folder."""
        usual = {"target_modules": "all-linear", "r": 3, "lora_alpha": 2}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(len(self.adapters))
            config = LoraConfig(**usual | settings, init_lora_weights=False)
            adapted = get_peft_model(deepcopy(self.model), config)
        adapted.peft_config["default"].base_model_name_or_path = str(self.folder)
        adapted.save_pretrained(folder)
        model = adapted.merge_and_unload().eval()
        self.adapters[name] = replace(self, folder=Path(folder), model=model, adapters={})
        return self.adapters[name]

    def under(self, adapter):
        return self.adapters[adapter] if adapter else self

    def logprobs(self, prompt, written, strength=0.0, guard=None, bias=None, words=()):
        """The distribution that each written token was drawn from, [written, vocabulary].

        With a guard, the tokens must have been drawn greedily, so that its rewinds can be retraced.
        """
        # An engine in this process patches transformers' decoder class, and the proof then fails.
        layout, circuit = Layout(self.model, prove=False), self.circuit
        hooks = circuit.edit.applied(layout, strength)
        with torch.no_grad(), hooks if strength else nullcontext():
            logits = self.model(torch.tensor([[*prompt, *written]])).logits[0, len(prompt) - 1 : -1]
        for token, amount in (bias or {}).items():
            logits[:, token] += amount
        if guard:
            rulings = self.guarded(prompt, len(written), strength, guard, bias, words).rulings
            for scores, (state, avoided) in zip(logits, rulings, strict=True):
                self._guard.apply(scores[None], torch.tensor([state]))
                scores[avoided] -= PENALTY
        return logits.log_softmax(-1)

    def guarded(self, prompt, length, strength, mode, bias, words=()):
        """Greedy decoding with the guard, a whole pass for each token."""
        draft = Draft(self._guard, prompt, dashes=True, words=joined_words(words))
        tokens, rulings, rewinds = [], [], 0
        while len(tokens) < length:
            scores = self.logprobs(prompt, [*tokens, 0], strength, bias=bias)[-1]
            state = draft.state + self._guard.offset(mode)
            self._guard.apply(scores[None], torch.tensor([state]))
            scores[draft.avoided] -= PENALTY
            tokens.append(int(scores.argmax()))
            rulings.append((state, draft.avoided))
            if draft.add(tokens[-1], is_last=len(tokens) == length):
                del tokens[len(draft) :], rulings[len(draft) :]
                rewinds += 1
        return Guarded(tokens, rulings, rewinds)

    @cached_property
    def _guard(self):
        return Guard(read_vocabulary(self.tokenizer), VOCAB_SIZE, "cpu")

    def readings(self, prompt, written, strength):
        """The dial that decided each written token, and the activations behind it."""
        layout, circuit = Layout(self.model, prove=False), self.circuit
        hooks = circuit.edit.applied(layout, strength)
        with torch.no_grad(), Reader(layout, circuit.addresses) as reader, hooks:
            self.model(torch.tensor([[*prompt, *written]]))
        activations = reader.activations()[0, len(prompt) - 1 : -1]
        return dial_reading(circuit, activations), activations


def make_subject(kind, folder, clamp=1.5, **settings):
    """`kind` is an architecture, or "mxfp4". Neurons span the first and the last MLP."""
    architecture = "gpt_oss" if kind == "mxfp4" else kind
    save_tiny_model(architecture, folder, **settings)
    model = tiny_model(architecture, **settings)
    if kind == "mxfp4":
        _pack(folder, model)
    first, *_, last = Layout(model, prove=False).shape.mlps()
    places = [(first, 0, 0.0), (first, 7, clamp), (first, first.width - 1, 0.0)]
    places += [(last, 12, 0.0), (last, last.width - 2, -clamp)]
    neurons = [
        {"layer": mlp.layer, "expert": mlp.experts and number % 4, "index": index, "clamp": value}
        for number, (mlp, index, value) in enumerate(places)
    ]
    for number, neuron in enumerate(neurons[1:]):
        neuron |= {"at_mark": 0.5 + number / 4, "at_contrast": number / 8}
    if kind != "mxfp4":  # whose weights cannot hold a scale
        neurons[2]["scale"], neurons[3]["scale"] = -0.5, 2.5
    circuit = Circuit(model=str(folder), neurons=neurons)
    return ReferenceModel(Path(folder), model, tiny_tokenizer(architecture), circuit)


def _pack(folder, model):
    """Give the checkpoint random MXFP4 experts, and the model those same numbers unpacked."""
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        sizes = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*sizes, 16), generator=generator).byte()
        scales = torch.randint(121, 124, sizes, generator=generator).byte()
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    for name in [name for name in tensors if name.endswith("_proj_bias")]:
        tensors[name] = tensors[name].bfloat16()  # as in real checkpoints, and in vLLM's kernels
        model.get_parameter(name).data.copy_(tensors[name])
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
