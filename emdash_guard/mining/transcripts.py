"""Responses from the model under study, with the positions at which it chose its punctuation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from emdash_guard.files.prompts import Prompt
from emdash_guard.mining.replay import Excerpt
from emdash_guard.mining.subject import Subject
from emdash_guard.model.decoding import Observer
from emdash_guard.model.exchange import DEFAULT_SAMPLING, Request
from emdash_guard.model.phases import Phase
from emdash_guard.model.rows import Row
from emdash_guard.steering.observers import Together

MEANT = 0.5
"""A written mark is a decision for it when the model gave it at least this probability."""
NEVER_IN_PLAY = 0.01
"""A written contrast is a decision against the mark when the mark had at most this."""


@dataclass(frozen=True)
class Transcript:
    """Positions index `tokens`, and position t decides token t + 1."""

    prompt: str
    answer: str
    tokens: Sequence[int]
    p_mark: dict[int, float]
    """The model's own probability of the mark, at each position that decided an answer token."""
    wrote_mark: list[int]
    wrote_contrast: list[int]
    expected: float
    """The mark's probability under the distribution sampled from, summed over the answer."""

    def for_mark(self) -> Excerpt:
        return Excerpt(self.tokens, [at for at in self.wrote_mark if self.p_mark[at] >= MEANT])

    def for_contrast(self) -> Excerpt:
        against = [at for at in self.wrote_contrast if self.p_mark[at] <= NEVER_IN_PLAY]
        return Excerpt(self.tokens, against)

    def elsewhere(self) -> Excerpt:
        """Where the mark was not in play, so that steering has no business changing anything."""
        return Excerpt(self.tokens, [at for at, p in self.p_mark.items() if p <= NEVER_IN_PLAY])

    def whole_answer(self) -> Excerpt:
        return Excerpt(self.tokens, list(self.p_mark))


def generate(
    subject: Subject,
    prompts: Sequence[Prompt],
    max_tokens: int,
    samples: range = range(1),
    guard: Callable[[], Observer] | None = None,
) -> list[Transcript]:
    """Each prompt's samples in turn. The same sample of a prompt always has the same seed."""
    chat = bool(subject.loaded.tokenizer.chat_template)
    requests = [
        Request(
            prompt.turns if chat else prompt.turns[-1:],
            "chat" if chat else "raw",
            DEFAULT_SAMPLING,
            max_tokens,
            sample=sample,
        )
        for prompt in prompts
        for sample in samples
    ]

    def observer() -> Observer:
        return Together([_MarkProbability(subject), *([guard()] if guard else [])])

    rows = sorted(subject.decoder.generate(requests, observer), key=lambda row: row.index)
    return [_transcript(subject, row) for row in rows]


write = generate


class _MarkProbability(Observer):
    def __init__(self, subject: Subject) -> None:
        self._marks = torch.tensor(subject.mark_tokens)
        self._own: list[float] = []

    def rewrite(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        self._marks = self._marks.to(logits.device)
        self._own = (logits[:, self._marks].logsumexp(-1) - logits.logsumexp(-1)).exp().tolist()
        return logits

    def observe(self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[Row]) -> None:
        sampled = probabilities[:, self._marks].sum(-1).tolist()
        for row, *both in zip(rows, self._own, sampled, strict=True):
            row.readings.setdefault("p_mark", []).append(both)


def _transcript(subject: Subject, row: Row) -> Transcript:
    first = len(row.prompt.tokens) - 1
    steps = [step for step, phase in enumerate(row.phases) if phase is Phase.ANSWER]
    own, sampled = zip(*row.readings["p_mark"], strict=True)

    def wrote(tokens: Sequence[int]) -> list[int]:
        wanted = set(tokens)
        return [first + step for step in steps if row.tokens[step] in wanted]

    return Transcript(
        prompt=row.request.prompt,
        answer=row.response().answer,
        tokens=[*row.prompt.tokens, *row.tokens],
        p_mark={first + step: own[step] for step in steps},
        wrote_mark=wrote(subject.mark_tokens),
        wrote_contrast=wrote(subject.contrast_tokens),
        expected=sum(sampled[step] for step in steps),
    )
