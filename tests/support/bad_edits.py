"""Adapters that are known to harm a model, each in one way, and one that changes nothing."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from emdash_guard.model.sequence import render
from tests.support.asking import ask


class Edits:
    """Writes LoRA adapters for a Llama. `examples` are pairs of a prompt and its answer."""

    def __init__(self, base, examples):
        self._base, self.tokenizer = str(base), AutoTokenizer.from_pretrained(base)
        self._examples = examples

    def empty(self, folder):
        return self._save(folder, self._adapted(range(1)))

    def noisy(self, folder, size):
        """Random changes to every MLP's output, `size` times as large as its weights."""
        model = self._adapted(None)
        for layer in (m for m in model.modules() if hasattr(m, "lora_B")):
            down, up = layer.lora_A.default.weight, layer.lora_B.default.weight
            up.data.normal_()
            up.data *= size * layer.base_layer.weight.norm() / (up @ down).norm().detach()
        return self._save(folder, model)

    def banning(self, folder, words):
        tokens = {self.tokenizer.encode(word, add_special_tokens=False)[0] for word in words}
        return self._biased(folder, sorted(tokens), -12)

    def shortening(self, folder, by):
        """Makes the end of the turn likelier, and changes as little else as it can."""
        return self._biased(folder, [self.tokenizer.eos_token_id], by)

    @torch.no_grad()
    def _biased(self, folder, tokens, by):
        """Adds about `by` to these tokens' logits everywhere, through the last MLP."""
        model = self._adapted([AutoConfig.from_pretrained(self._base).num_hidden_layers - 1])
        decoder = model.get_base_model().model
        layer, inputs, sizes, chances = decoder.layers[-1].mlp.down_proj, [], [], []
        layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0, 1:]))
        decoder.norm.register_forward_pre_hook(lambda _, args: sizes.append(args[0][0, 1:]))
        for prompt, answer in self._examples:
            asked = render(self.tokenizer, ask(prompt)).tokens
            row = [*asked, *self.tokenizer.encode(answer, add_special_tokens=False)]
            chances.append(model(torch.tensor([row])).logits[0].softmax(-1).mean(0))
        # One side reads the size that the final norm divides by, and so acts as a constant.
        size = torch.cat(sizes).square().mean(-1).sqrt()
        layer.lora_A.default.weight[0] = _fitted(torch.cat(inputs), size, 1e-2)
        head = model.get_output_embeddings().weight * decoder.norm.weight
        weights = torch.stack(chances).mean(0).index_fill(0, torch.tensor(tokens), 1)
        weights = (weights + 0.1 / len(weights)).sqrt()[:, None]
        wanted = torch.zeros(len(head)).index_fill(0, torch.tensor(tokens), by)
        layer.lora_B.default.weight[:, 0] = _fitted(head * weights, wanted * weights[:, 0], 1e-4)
        return self._save(folder, model)

    def _adapted(self, layers):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(self._base, dtype=torch.float32)
        layers = None if layers is None else list(layers)
        config = LoraConfig(
            r=4, lora_alpha=4, target_modules=["down_proj"], layers_to_transform=layers
        )
        return get_peft_model(model, config)

    def _save(self, folder, model):
        model.save_pretrained(folder, save_embedding_layers=False)
        return folder


def _fitted(rows, wanted, caution):
    """Ridge regression."""
    rows, wanted = rows.double(), wanted.double()
    square = rows.T @ rows
    square += caution * square.diagonal().mean() * torch.eye(len(square))
    return torch.linalg.solve(square, rows.T @ wanted).float()
