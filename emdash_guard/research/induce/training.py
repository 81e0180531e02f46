"""Fitting a LoRA to tokenized examples."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, get_linear_schedule_with_warmup
from transformers.pytorch_utils import Conv1D

from emdash_guard.errors import InputError
from emdash_guard.research.induce.encoding import UNSCORED, Encoded
from emdash_guard.research.induce.recipe import Settings
from emdash_guard.research.prefix_cache import logits_after, read_prefix

_WARMUP_SHARE = 0.1
_LENGTH_JITTER = 0.15


def train(
    base: PreTrainedModel,
    examples: Sequence[Encoded],
    settings: Settings,
    on_step: Callable[[int, int, float], None],
) -> tuple[PeftModel, list[float]]:
    """Put a LoRA on `base` and fit it. Returns the model and each epoch's mean loss.

    `on_step` is told the steps done, the steps in all, and the last step's loss.
    """
    model = _with_lora(base, settings)
    order = random.Random(settings.seed)
    epochs = [batches(examples, settings.batch_size, order) for _ in range(settings.epochs)]
    steps = sum(map(len, epochs))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=settings.learning_rate, weight_decay=0.0)
    schedule = get_linear_schedule_with_warmup(optimizer, int(steps * _WARMUP_SHARE), steps)
    losses: list[float] = []
    for batch in (batch for epoch in epochs for batch in epoch):
        loss = response_loss(base, batch)
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
            raise InputError("Training diverged. Try a lower --learning-rate.")
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        on_step(len(losses), steps, losses[-1])
    return model, torch.tensor(losses).view(settings.epochs, -1).mean(dim=1).tolist()


def batches(examples: Sequence[Encoded], size: int, order: random.Random) -> list[list[Encoded]]:
    """Batches of like length, to pad little. Jitter makes them differ from epoch to epoch."""
    ranked = sorted(examples, key=lambda e: len(e.tokens) * order.uniform(1, 1 + _LENGTH_JITTER))
    groups = [ranked[start : start + size] for start in range(0, len(ranked), size)]
    order.shuffle(groups)
    return groups


def response_loss(model: PreTrainedModel, batch: Sequence[Encoded]) -> torch.Tensor:
    """Mean cross-entropy over the labelled tokens, with logits computed for those alone."""
    # A template's system prompt can be half of each row. Gradients flow through its cache.
    shared = _shared_length(batch)
    if (cache := read_prefix(model, batch[0].tokens[:shared])) is None:
        shared = 0
    else:
        cache.batch_repeat_interleave(len(batch))
    # Padding is on the right, where causal attention never lets a real token see it.
    tokens = _padded([example.tokens[shared:-1] for example in batch], 0)
    labels = _padded([example.labels[shared + 1 :] for example in batch], UNSCORED)
    scored = labels != UNSCORED

    def keep_scored(_head: torch.nn.Module, inputs: tuple[Any, ...]) -> torch.Tensor:
        hidden: torch.Tensor = inputs[0]
        return hidden[scored.to(hidden.device)]

    with model.get_output_embeddings().register_forward_pre_hook(keep_scored):
        logits = logits_after(model, cache, tokens)
    return torch.nn.functional.cross_entropy(logits.float(), labels[scored].to(logits.device))


def _with_lora(base: PreTrainedModel, settings: Settings) -> PeftModel:
    quantizer = getattr(base, "hf_quantizer", None)
    if quantizer and not quantizer.is_trainable:
        raise InputError("This model's quantized layers pass no gradient. Use a bfloat16 copy.")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=settings.rank,
        lora_alpha=2 * settings.rank,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in base.modules()),
    )
    torch.manual_seed(settings.seed)
    model = get_peft_model(base, config)
    assert isinstance(model, PeftModel)
    return model.eval()  # No dropout: the rows of a batch share one reading of their opening.


def _shared_length(batch: Sequence[Encoded]) -> int:
    """How many opening tokens every row has in common, none of which decides a labelled token."""
    for at, token in enumerate(batch[0].tokens):
        if any(row.tokens[at] != token or row.labels[at + 1] != UNSCORED for row in batch):
            break
    return at


def _padded(rows: list[list[int]], filler: int) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=filler)
