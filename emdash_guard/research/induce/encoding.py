"""From an example to its tokens and labels, with the prompt as the gate will render it."""

from dataclasses import dataclass

from emdash_guard.errors import InputError, RequestError
from emdash_guard.files.prompts import Message
from emdash_guard.model.exchange import Request
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.phases import ControlTokens, Phase
from emdash_guard.model.rendering import render
from emdash_guard.research.induce.examples import TrainingExample

UNSCORED = -100
_PLACEHOLDER = "PLACEHOLDER"


@dataclass(frozen=True)
class Encoded:
    """One example. `labels` repeats `tokens` where they are learnt, and is UNSCORED elsewhere."""

    tokens: list[int]
    labels: list[int]


class Encoder:
    """Labels the response and the token that ends it, and nothing else."""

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
        """Gemma and Phi end a turn with another token than the one that ends a text."""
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
