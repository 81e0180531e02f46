"""Telling reasoning from answer on token ids, as they are generated."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum
from functools import cache
from itertools import groupby
from typing import Any

from emdash_guard.markers.reasoning import (
    FORMAT_OF,
    FORMATS,
    TAG_PARTS,
    Harmony,
    ReasoningFormat,
    Split,
    is_quoted,
    left_open,
    split_reasoning,
    token_tags,
    unwrapped,
)

_TAIL = 40
"""Enough tokens for the longest tag, spelled a byte at a time, and the text just before it."""
# A character that is split over tokens decodes as U+FFFD until it is whole.
_LAST_CHARACTERS = frozenset(tag[-1] for tag in FORMAT_OF) | {"\ufffd"}


class Phase(Enum):
    ANSWER = "answer"
    REASONING = "reasoning"
    """Also tool calls: whatever the model writes that is not addressed to the reader."""
    MARKUP = "markup"
    """Tags, message headers and the end of the turn."""


class Tracker(ABC):
    """Follows one response token by token, and labels each token with its phase."""

    def __init__(self, controls: "ControlTokens", phase: Phase) -> None:
        self.phase = phase
        """What the next token will be, unless it is markup."""
        self.tokens: list[int] = []
        self.phases: list[Phase] = []
        self.answer_length = 0
        self._controls = controls

    def add(self, token: int, *, markup: bool = False) -> None:
        self.tokens.append(token)
        phase = self._read(token)
        phase = Phase.MARKUP if markup else phase
        self.phases.append(phase)
        self.answer_length += phase is Phase.ANSWER

    def split(self) -> Split:
        """The text so far."""
        reasoning, answer = (
            self._controls.shown(
                [t for t, p in zip(self.tokens, self.phases, strict=True) if p is phase]
            )
            for phase in (Phase.REASONING, Phase.ANSWER)
        )
        return Split(
            reasoning.strip(), answer.lstrip() if Phase.MARKUP in self.phases[:-1] else answer
        )

    @abstractmethod
    def closing(self) -> list[int]:
        """The tokens that end the reasoning here and begin the answer."""

    @abstractmethod
    def opening(self) -> list[int] | None:
        """The tokens that begin the reasoning, or None if this model cannot reason here."""

    @abstractmethod
    def _read(self, token: int) -> Phase: ...


class TagTracker(Tracker):
    """For reasoning between two tags, such as <think> and </think>. The prompt may hold either."""

    def __init__(self, controls: "ControlTokens", prompt: Sequence[int]) -> None:
        self._format = left_open(controls.text(prompt[-_TAIL:]))
        super().__init__(controls, Phase.REASONING if self._format else Phase.ANSWER)
        self._started_open = self._format is not None
        self._answering = False
        self._may_reason = controls.is_likely_to_reason(prompt)

    def opening(self) -> list[int] | None:
        if self._started_open:
            return []
        tags = self._controls.tags.values()
        form = next((one for one in FORMATS if one.opens in tags), None)
        if not (form and self._may_reason):
            return None
        return self._controls.encode(f"{form.opens}{form.label}\n")

    def closing(self) -> list[int]:
        return self._controls.encode(self._format.ending) if self._format else []

    def split(self) -> Split:
        form = self._format
        if form and form.closes in self._controls.tags.values():
            split = super().split()
            reasoning = split.reasoning.removeprefix(form.label).lstrip()
            return Split(reasoning, unwrapped(split.answer, form.closes))
        # A token may hold the end of a spelled tag and the start of the answer, so cut the text.
        return split_reasoning(self._written(), starts_in_reasoning=self._started_open)

    def _read(self, token: int) -> Phase:
        tag, length = self._tag_ending_with(token)
        if not tag:
            return self.phase
        form = FORMAT_OF[tag]
        if self.phase is Phase.REASONING:
            if (form, tag) != (self._format, form.closes):
                return self.phase
        elif not self._is_in_use(form, tag, length):
            return self.phase
        # Some models write only the closing tag: what came before was reasoning after all.
        before: list[Phase] = [Phase.REASONING if p is Phase.ANSWER else p for p in self.phases]
        self.phases = before[: len(before) - length + 1] + [Phase.MARKUP] * (length - 1)
        self._format, self.answer_length = form, 0
        self.phase = Phase.REASONING if tag == form.opens else Phase.ANSWER
        self._answering = tag == form.closes
        return Phase.MARKUP

    def _is_in_use(self, form: ReasoningFormat, tag: str, length: int) -> bool:
        """Whether a tag outside the reasoning acts as a tag, and is not just mentioned."""
        if tag == form.opens:
            earlier = zip(self.tokens[:-length], self.phases, strict=False)
            in_use = not self._controls.text([t for t, p in earlier if p is Phase.ANSWER]).strip()
        else:
            in_use = not self._answering and (
                length == 1 or bool(split_reasoning(self._written()).reasoning)
            )
        self._answering = True
        return in_use

    def _tag_ending_with(self, token: int) -> tuple[str, int]:
        """The tag that this token completes, if any, and how many tokens it takes."""
        controls = self._controls
        if token in controls.tags:
            return controls.tags[token], 1
        if not controls.may_end_a_tag(token):
            return "", 0
        tail = self.tokens[-_TAIL:]
        text, known = controls.text(tail), len(controls.text(tail[:-1]).rstrip("\ufffd"))
        for tag in FORMAT_OF:
            at = text.find(tag, max(known - len(tag) + 1, 0))
            if at >= 0 and not is_quoted(text, at, at + len(tag)):
                return tag, next(n for n in range(1, _TAIL + 1) if tag in controls.text(tail[-n:]))
        return "", 0

    def _written(self) -> str:
        tokens = [token for token in self.tokens if token not in self._controls.ends]
        return self._controls.shown(tokens, keep_tags=True)


class HarmonyTracker(Tracker):
    """For gpt-oss, whose response is a series of messages, each with a header."""

    def __init__(self, controls: "ControlTokens", prompt: Sequence[int]) -> None:
        super().__init__(controls, Phase.ANSWER)
        self._header: list[int] = []
        for token in prompt:
            self._read(token)

    def split(self) -> Split:
        """Each message of the answer begins a line, as it does from a server."""
        runs = groupby(zip(self.tokens, self.phases, strict=True), key=lambda pair: pair[1])
        messages = [[token for token, _ in run] for phase, run in runs if phase is Phase.ANSWER]
        split = super().split()
        if len(messages) < 2:
            return split
        return Split(split.reasoning, "\n".join(map(self._controls.shown, messages)).lstrip())

    def opening(self) -> list[int]:
        return self._controls.encode(f"{Harmony.CHANNEL}analysis{Harmony.MESSAGE}")

    def closing(self) -> list[int]:
        whole = self._controls.encode(Harmony.ENDING)
        begun = self.phase is Phase.MARKUP and whole[: len(self._header)] == self._header
        return whole[len(self._header) :] if begun else whole

    def _read(self, token: int) -> Phase:
        tag = self._controls.tags.get(token)
        if tag == Harmony.MESSAGE:
            header = self._controls.text(self._header).rpartition(Harmony.START)[2]
            self.phase = Phase.ANSWER if Harmony.is_answer(header) else Phase.REASONING
            self._header = []
        elif tag == Harmony.END:
            self.phase, self._header = Phase.MARKUP, [token]
        elif tag or self.phase is Phase.MARKUP:
            self.phase = Phase.MARKUP
            self._header.append(token)
        else:
            return self.phase
        return Phase.MARKUP


class ControlTokens:
    """How one tokenizer's models mark their reasoning and end their turn."""

    def __init__(self, tokenizer: Any, end_tokens: int | Sequence[int] | None = None) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_vocab()
        self._is_harmony = added.keys() >= set(Harmony.TAGS)
        self.tags: dict[int, str] = {added[tag]: tag for tag in token_tags(added)}
        """The tags of reasoning that are single tokens."""
        listed = [end_tokens] if isinstance(end_tokens, int) else end_tokens or []
        ends = {tokenizer.eos_token_id, *listed}
        if self._is_harmony:
            ends |= set(map(added.get, Harmony.ENDS_OF_TURN))
        self.ends: set[int] = ends - {None, *self.tags}
        entries = tokenizer.added_tokens_decoder.items()
        self._special = {token: entry.content for token, entry in entries if entry.special}
        self.may_end_a_tag = cache(
            lambda token: not _LAST_CHARACTERS.isdisjoint(self.text([token]))
        )

    def follow(self, prompt: Sequence[int]) -> Tracker:
        """A tracker for one response to this prompt."""
        return (HarmonyTracker if self._is_harmony else TagTracker)(self, prompt)

    def is_likely_to_reason(self, prompt: Sequence[int]) -> bool:
        """Whether this prompt opens the reasoning, or leaves a model that has tags free to."""
        end = self.text(prompt[-_TAIL:]).rstrip()
        is_closed = end.endswith(tuple(form.closes for form in FORMATS))
        return bool(left_open(end) or (self.tags and not is_closed))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def text(self, tokens: Sequence[int]) -> str:
        """With special tokens, and the spaces around punctuation as the model wrote them."""
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def shown(self, tokens: Sequence[int], *, keep_tags: bool = False) -> str:
        """What a reader sees: no special token, unless it is part of a tag that is to be kept."""
        parts = TAG_PARTS if keep_tags else ()
        return self.text([t for t in tokens if t not in self._special or self._special[t] in parts])
