"""Telling reasoning from answer on token ids, as they are generated."""

from collections.abc import Sequence
from enum import Enum
from typing import Any


class Phase(Enum):
    ANSWER = "answer"
    REASONING = "reasoning"
    """Also tool calls: whatever the model writes that is not addressed to the reader."""
    MARKUP = "markup"
    """Tags, message headers and the end of the turn."""


class Tracker:
    """Follows one response. This one serves models that have no tokens for reasoning."""

    def __init__(self, phase: Phase = Phase.ANSWER) -> None:
        self.phase = phase
        """What the next token will be, unless it is markup."""
        self.tokens: list[int] = []
        self.phases: list[Phase] = []
        self.answer_length = 0

    def add(self, token: int, *, markup: bool = False) -> None:
        phase = self._read(token)
        phase = Phase.MARKUP if markup else phase
        self.tokens.append(token)
        self.phases.append(phase)
        self.answer_length += phase is Phase.ANSWER

    def tokens_in(self, phase: Phase) -> list[int]:
        return [t for t, p in zip(self.tokens, self.phases, strict=True) if p is phase]

    def closing(self) -> list[int]:
        """The tokens that end the reasoning here and begin the answer."""
        return []

    def _read(self, token: int) -> Phase:
        return self.phase


class ThinkTracker(Tracker):
    """`<think>reasoning</think>answer`, where the prompt may hold either tag."""

    def __init__(self, dialect: "Dialect", prompt: Sequence[int]) -> None:
        opened = dialect.text(prompt[-8:]).rstrip().endswith("<think>")
        super().__init__(Phase.REASONING if opened else Phase.ANSWER)
        self._dialect = dialect
        self._closed = False

    def closing(self) -> list[int]:
        return self._dialect.encode("\n</think>\n\n")

    def _read(self, token: int) -> Phase:
        tag = self._dialect.tags.get(token)
        if tag == "<think>" and self._dialect.text(self.tokens_in(Phase.ANSWER)).strip():
            self._closed = True  # the answer is under way, and only talks about the tags
            return self.phase
        if tag == "<think>":
            self.phase = Phase.REASONING
        elif tag == "</think>" and (self.phase is Phase.REASONING or not self._closed):
            # Some models write only the closing tag: what came before was reasoning after all.
            self.phases = [Phase.REASONING if p is Phase.ANSWER else p for p in self.phases]
            self.phase, self.answer_length, self._closed = Phase.ANSWER, 0, True
        else:
            return self.phase
        return Phase.MARKUP


class HarmonyTracker(Tracker):
    """gpt-oss's messages, `<|start|>role<|channel|>name<|message|>text<|end|>`.

    Only the channel called final is the answer.
    """

    def __init__(self, dialect: "Dialect", prompt: Sequence[int]) -> None:
        super().__init__()
        self._dialect = dialect
        self._header: list[int] = []
        for token in prompt:
            self._read(token)

    def closing(self) -> list[int]:
        whole = self._dialect.encode("<|end|><|start|>assistant<|channel|>final<|message|>")
        begun = self.phase is Phase.MARKUP and whole[: len(self._header)] == self._header
        return whole[len(self._header) :] if begun else whole

    def _read(self, token: int) -> Phase:
        tag = self._dialect.tags.get(token)
        if tag == "<|message|>":
            channel = self._dialect.text(self._header).rpartition("<|channel|>")[2]
            self.phase = Phase.ANSWER if channel.lstrip().startswith("final") else Phase.REASONING
            self._header = []
        elif tag == "<|end|>":
            self.phase, self._header = Phase.MARKUP, [token]
        elif tag or self.phase is Phase.MARKUP:
            self.phase = Phase.MARKUP
            self._header.append(token)
        else:
            return self.phase
        return Phase.MARKUP


_TAGS = {
    HarmonyTracker: ("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
    ThinkTracker: ("<think>", "</think>"),
}


class Dialect:
    """How one tokenizer's models mark their reasoning and end their turn."""

    def __init__(self, tokenizer: Any, end_tokens: int | Sequence[int] | None = None) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_vocab()
        self._tracker = next((t for t, tags in _TAGS.items() if added.keys() >= set(tags)), None)
        self.tags = {added[tag]: tag for tag in _TAGS[self._tracker]} if self._tracker else {}
        listed = [end_tokens] if isinstance(end_tokens, int) else end_tokens or []
        ends = {tokenizer.eos_token_id, *listed}
        if self._tracker is HarmonyTracker:
            ends |= {added.get("<|return|>"), added.get("<|call|>")}
        self.ends: set[int] = ends - {None, *self.tags}

    def follow(self, prompt: Sequence[int]) -> Tracker:
        """A tracker for one response to this prompt."""
        return self._tracker(self, prompt) if self._tracker else Tracker()

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))
