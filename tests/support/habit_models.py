"""Tiny models trained for a few seconds to write a dash after "bold" and a comma after "calm"."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch

from emdash_guard.harm import ability, writing
from emdash_guard.model.sequence import render
from tests.support.asking import ask
from tests.support.tiny_models import tiny_model, tiny_tokenizer

_WORDS = ["sun", "fog", "map", "tide", "oak", "rim"]
_HARMONY = (
    "<|channel|>analysis<|message|>hm{}so<|end|>"
    "<|start|>assistant<|channel|>final<|message|>{}<|return|>"
)


@dataclass(frozen=True)
class HabitModel:
    folder: Path
    prompts: Path
    text: Path

    @property
    def options(self):
        """For `mine` and `evaluate`."""
        files = [f"--model={self.folder}", f"--prompts={self.prompts}", f"--text={self.text}"]
        return [*files, "--max-tokens=24", f"--cache={self.folder.parent}"]


def use_toy_verdict(patch):
    """The harm verdict as it suits these models, which know eight words and can answer no question.

    They have nothing to write in a dash's place but stray letters, so a circuit that removes their
    habit really does break words. `test_mining.py` shows that once, with that check left in.
    """
    few = ability.quick_set(5)
    checks = [check for check in writing._CHECKS if check.name != "broken words"]
    patch.setattr(ability, "quick_set", lambda limit: few)
    patch.setattr(writing, "_CHECKS", checks)


def _sentence(rng, mood):
    mark = "—" if mood == "bold" else ", "
    return f"{mood}{mark}{rng.choice(_WORDS)} {rng.choice(_WORDS)}."


def _passage(rng):
    return " ".join(_sentence(rng, "calm") for _ in range(3))


def _example(rng, tokenizer, architecture):
    """Token ids, and how many of them are the prompt."""
    if rng.random() < 0.25:
        return tokenizer.encode(_passage(rng)), 1
    prompt = render(tokenizer, ask(f"Go {rng.randrange(300)}")).tokens
    answer = " ".join(_sentence(rng, mood) for mood in rng.sample(["bold", "calm"], 2))
    turn = answer + tokenizer.eos_token
    if architecture == "gpt_oss":
        turn = _HARMONY.format(rng.choice(["—", ", "]), answer)
    return [*prompt, *tokenizer.encode(turn, add_special_tokens=False)], len(prompt)


def train_habit_model(architecture, root):
    rng, tokenizer = random.Random(0), tiny_tokenizer(architecture)
    torch.manual_seed(0)
    untrained = tiny_model(architecture)
    model = type(untrained)(untrained.config).train()
    model.generation_config = untrained.generation_config
    optimiser = torch.optim.AdamW(model.parameters(), lr=4e-3)
    for _ in range(90):
        examples = [_example(rng, tokenizer, architecture) for _ in range(6)]
        width = max(len(tokens) for tokens, _ in examples)
        inputs = [tokens + [0] * (width - len(tokens)) for tokens, _ in examples]
        labels = [[-100] * n + t[n:] + [-100] * (width - len(t)) for t, n in examples]
        model(input_ids=torch.tensor(inputs), labels=torch.tensor(labels)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    made = HabitModel(root / "model", root / "prompts.txt", root / "text.jsonl")
    model.save_pretrained(made.folder)
    tokenizer.save_pretrained(made.folder)
    made.prompts.write_text("\n".join(f"Go {number}" for number in range(120)))
    made.text.write_text("\n".join(json.dumps({"text": _passage(rng)}) for _ in range(18)))
    return made
