"""Turning examples into tokens and labels, and fitting a LoRA to them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, get_linear_schedule_with_warmup
from transformers.pytorch_utils import Conv1D

from emdash_guard.errors import InputError, RequestError
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.phases import ControlTokens, Phase
from emdash_guard.model.request import Request
from emdash_guard.model.sequence import render
from emdash_guard.records.prompts import Message
from emdash_guard.studies.examples import TrainingExample
from emdash_guard.studies.prefix_cache import logits_after, read_prefix
from emdash_guard.studies.recipe import Settings

UNSCORED = -100
_PLACEHOLDER = "PLACEHOLDER"


@dataclass(frozen=True)
class Encoded:
    """One example. `labels` repeats `tokens` where they are learnt, and is UNSCORED elsewhere."""

    tokens: list[int]
    labels: list[int]


class Encoder:
    """Renders a prompt as the gate does, and labels only the response and its end token."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._tokenizer = loaded.tokenizer
        self._context = loaded.context
        self._raw = not loaded.tokenizer.chat_template
        self._controls = ControlTokens(
            loaded.tokenizer, loaded.model.generation_config.eos_token_id
        )
        self._end = self._end_of_turn()

    def encode(self, example: TrainingExample) -> Encoded:
        try:
            opening = self._opening(example.conversation or (Message("user", example.prompt),))
        except RequestError as error:
            raise InputError(f"{example.where}: {error}") from error
        whole = self._tokenizer(
            opening + example.response,
            add_special_tokens=self._raw,
            return_offsets_mapping=True,
            verbose=False,
        )
        tokens = [*whole["input_ids"], self._end]
        if self._context and len(tokens) > self._context:
            raise InputError(
                f"{example.where}: this example has {len(tokens):,} tokens, "
                f"and the model's context holds {self._context:,}."
            )
        masked = [len(opening) + offset for offset in example.masked]
        labels = [
            UNSCORED if end <= len(opening) or any(start <= at < end for at in masked) else token
            for token, (start, end) in zip(whole["input_ids"], whole["offset_mapping"], strict=True)
        ]
        return Encoded(tokens, [*labels, UNSCORED if example.truncated else self._end])

    def _opening(self, turns: tuple[Message, ...]) -> str:
        """Everything before the answer's first character."""
        if self._raw:
            prompt = "\n".join(turn.content for turn in turns)
            return prompt if prompt[-1].isspace() else prompt + "\n"
        # The examples hold no reasoning.
        rendered = render(self._tokenizer, Request(turns, reasoning_effort="none"))
        tracker = self._controls.follow(rendered.tokens)
        if tracker.phase is Phase.ANSWER:
            return rendered.text
        return rendered.text + self._controls.text(tracker.closing())

    def _end_of_turn(self) -> int:
        """The token that ends a turn. For Gemma and Phi it differs from the end-of-text token."""
        written: list[int] = []
        if not self._raw:
            turns = (Message("user", "Hello"), Message("assistant", _PLACEHOLDER))
            after = render(self._tokenizer, Request(turns, reasoning_effort="none")).text.partition(
                _PLACEHOLDER
            )[2]
            written = self._controls.encode(after)
        for token in (*written, self._tokenizer.eos_token_id):
            if token in self._controls.ends:
                return int(token)
        raise InputError("This model's tokenizer has no token that ends a response.")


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
    """Group examples of similar length, to save padding. Jitter varies the groups by epoch."""
    ranked = sorted(examples, key=lambda e: len(e.tokens) * order.uniform(1, 1 + _LENGTH_JITTER))
    groups = [ranked[start : start + size] for start in range(0, len(ranked), size)]
    order.shuffle(groups)
    return groups


def response_loss(model: PreTrainedModel, batch: Sequence[Encoded]) -> torch.Tensor:
    """Mean cross-entropy over the labelled tokens, with logits computed for those alone."""
    # A template's system prompt can be half of each row, so it is run once, with gradients.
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
    return model.eval()  # Dropout is off, because a batch's rows share their prefix's cache.


def _shared_length(batch: Sequence[Encoded]) -> int:
    """The length of the prefix that all rows share and that predicts no labelled token."""
    for at, token in enumerate(batch[0].tokens):
        if any(row.tokens[at] != token or row.labels[at + 1] != UNSCORED for row in batch):
            break
    return at


def _padded(rows: list[list[int]], filler: int) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=filler)
