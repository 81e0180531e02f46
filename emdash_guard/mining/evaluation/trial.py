"""Measures one kind of steering against the unsteered model, on the same prompts and seeds."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import numpy as np

from emdash_guard.errors import BackendError
from emdash_guard.files.prompts import Prompt
from emdash_guard.markers.definition import BUILT_IN, substitutes_for
from emdash_guard.markers.document import Document
from emdash_guard.mining.damage import Yardstick, excerpts_of
from emdash_guard.mining.evaluation.outcome import Outcome
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import Transcript, write
from emdash_guard.model.shape import Neuron
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.means import pooled_mean
from emdash_guard.stats.tally import Tally
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.observers import guarding


@dataclass(frozen=True)
class Steering:
    name: str
    clamps: Mapping[Neuron, float] = field(default_factory=dict)
    scales: Mapping[Neuron, float] = field(default_factory=dict)
    guard: str | None = None

    @property
    def neurons(self) -> int:
        return len(self.clamps) + len(self.scales)


class Trial:
    def __init__(
        self,
        subject: Subject,
        prompts: Sequence[Prompt],
        passages: Sequence[str],
        max_tokens: int,
        samples: int,
    ) -> None:
        self._subject, self._prompts = subject, prompts
        self._max_tokens, self._samples = max_tokens, samples
        self._text = Yardstick(subject, excerpts_of(subject, passages))
        self.unsteered = write(subject, prompts, max_tokens, range(samples))
        self._baseline = self._tally(self.unsteered)
        if not self._baseline.size:
            raise BackendError(
                "The unsteered model gave no answers, so there is nothing to measure."
            )

    def run(self, steering: Steering) -> tuple[Outcome, list[Transcript]]:
        subject, damage = self._subject, None
        if not (steering.neurons or steering.guard):
            transcripts = self.unsteered
        else:
            guard = guarding(subject.loaded, steering.guard) if steering.guard else None
            hooks = subject.steered(steering.clamps, steering.scales)
            with hooks if steering.neurons else nullcontext():
                samples = range(self._samples)
                transcripts = write(subject, self._prompts, self._max_tokens, samples, guard)
                damage = self._text.damage() if steering.neurons else None
        tally = self._tally(transcripts)
        documents = [Document(t.answer) for t in transcripts]
        lengths = self._per_prompt([len(t.answer) for t in transcripts])
        outcome = Outcome(
            name=steering.name,
            neurons=steering.neurons,
            marks=round(tally.marks),
            rate=intervals.rate(tally, ERROR_RATE) if tally.size else None,
            suppression=self._suppression(tally) if transcripts is not self.unsteered else None,
            substitutes={
                marker.name: sum(document.count(marker) for document in documents)
                for marker in substitutes_for(subject.marker)
            },
            length=pooled_mean(lengths, [self._samples] * len(lengths)),
            unanswered=sum(not t.answer.strip() for t in transcripts),
            perplexity=damage.perplexity if damage else None,
            kl=damage.kl if damage else None,
        )
        return outcome, transcripts

    def _suppression(self, tally: Tally) -> Estimate | None:
        if not (self._baseline.marks and tally.size):
            return None
        # The unsteered responses show how large a burst can be, so none has to be assumed.
        burst = max(tally.largest, self._baseline.largest)
        left = intervals.ratio(
            replace(tally, assumed_burst=burst),
            replace(self._baseline, assumed_burst=burst),
            ERROR_RATE,
        )
        return Estimate(1 - left.value, 1 - left.high, 1 - left.low)

    def _tally(self, transcripts: Sequence[Transcript]) -> Tally:
        """A claim about the model at large, so the prompt is the unit."""
        documents = [Document(t.answer) for t in transcripts]
        marker = BUILT_IN.get(self._subject.marker)
        marks = (
            [d.count(marker) for d in documents]
            if marker
            else [len(t.wrote_mark) for t in transcripts]
        )
        sizes = self._per_prompt([document.size("chars") for document in documents])
        return Tally.of(self._per_prompt(marks), sizes, range(len(sizes)))

    def _per_prompt(self, values: Sequence[int]) -> list[int]:
        totals: list[int] = np.reshape(values, (-1, self._samples)).sum(1).tolist()
        return totals
