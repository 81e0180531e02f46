"""Measuring steering against the unsteered model, by sampling the same prompts and seeds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import fisher_exact

from emdash_guard.errors import BackendError
from emdash_guard.files.prompts import Prompt
from emdash_guard.gate.evidence import Evidence
from emdash_guard.gate.schema import SuiteSettings
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.mining.damage import DamageMeter
from emdash_guard.mining.literal import literal_uses
from emdash_guard.mining.options import Asking
from emdash_guard.mining.outcome import BeforeAfter, Damage, Outcome, Removal
from emdash_guard.mining.stand_ins import substitutes, written_instead
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import Transcript, generate
from emdash_guard.model.exchange import Response
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.means import pooled_mean
from emdash_guard.stats.tally import Tally
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.steering import UNSTEERED, Steering

_EXAMPLES = 4


class Trial:
    def __init__(
        self,
        subject: Subject,
        prompts: Sequence[Prompt],
        text: DamageMeter,
        asking: Asking,
        samples: int = 1,
    ) -> None:
        self._subject, self._prompts, self._text = subject, prompts, text
        self._asking, self._samples = asking, samples
        self.transcripts = generate(subject, prompts, asking, range(samples))
        """The unsteered model's."""
        if not any(Document(transcript.answer).size("chars") for transcript in self.transcripts):
            raise BackendError(
                "The unsteered model gave no answers, so there is nothing to measure."
            )
        self.unsteered = self._outcome("unsteered", UNSTEERED, self.transcripts, None)

    def run(
        self, name: str, steering: Steering, *, damage: Damage | None = None, literal: bool = False
    ) -> tuple[Outcome, list[BeforeAfter]]:
        """`damage` may be known already. `literal` also asks for the marks outright."""
        samples = range(self._samples)
        after = generate(self._subject, self._prompts, self._asking, samples, steering)
        damage = damage or (self._text.damage(steering) if steering.neurons else None)
        # The first that had a mark, whatever became of it.
        pairs = zip(self.transcripts, after, strict=True)
        marked = {b.prompt: (b, a) for b, a in pairs if any(m.written for m in b.marks.values())}
        examples = [
            BeforeAfter(prompt=b.prompt, before=b.answer, after=a.answer)
            for b, a in list(marked.values())[:_EXAMPLES]
        ]
        return self._outcome(name, steering, after, damage, literal=literal), examples

    def spoils_answers(self, outcome: Outcome) -> bool:
        """Whether the gate would clearly set more aside. A model that loops writes no mark."""
        sides = outcome.set_aside, self.unsteered.set_aside
        by_rule = [[side.get(rule, 0) for side in sides] for rule in outcome.set_aside]
        tables = (
            [[count, len(self.transcripts) - count] for count in counts]
            for counts in [[sum(side.values()) for side in sides], *by_rule]
        )
        return any(fisher_exact(t, alternative="greater").pvalue < ERROR_RATE for t in tables)

    def _outcome(
        self,
        name: str,
        steering: Steering,
        transcripts: Sequence[Transcript],
        damage: Damage | None,
        *,
        literal: bool = False,
    ) -> Outcome:
        subject = self._subject
        removals = [self._removal(marker, transcripts) for marker in subject.markers]
        for at, marker in enumerate(subject.markers if literal else ()):
            uses = literal_uses(subject, marker, self.transcripts, self._asking, steering)
            removals[at] = removals[at].model_copy(update={"literal": uses})
        lengths, first = self._per_prompt([len(t.answer) for t in transcripts]), removals[0]
        return Outcome(
            name=name,
            neurons=len(steering.neurons),
            marks=first.marks,
            rate=first.rate,
            suppression=first.suppression,
            substitutes=first.substitutes,
            length=pooled_mean(lengths, [self._samples] * len(lengths)),
            unanswered=sum(not t.answer.strip() for t in transcripts),
            perplexity=damage.perplexity if damage else None,
            kl=damage.kl if damage else None,
            markers=removals,
            damage=damage,
            set_aside=self._set_aside(transcripts),
        )

    def _removal(self, marker: Marker, transcripts: Sequence[Transcript]) -> Removal:
        counted, expected = self._tallies(marker, transcripts)
        before = self._tallies(marker, self.transcripts)
        is_steered = transcripts is not self.transcripts
        return Removal(
            marker=marker.name,
            marks=round(counted.marks),
            expected=expected.marks,
            rate=intervals.rate(counted, ERROR_RATE) if counted.size else None,
            suppression=_fall(before[0], counted) if is_steered else None,
            expected_suppression=_fall(before[1], expected) if is_steered else None,
            substitutes=substitutes(marker, [Document(t.answer) for t in transcripts]),
            instead=written_instead(self._subject, marker, self.transcripts, transcripts),
        )

    def _tallies(self, marker: Marker, transcripts: Sequence[Transcript]) -> tuple[Tally, Tally]:
        """Counted and expected. A claim about the model at large, so the prompt is the unit."""
        documents = [Document(t.answer) for t in transcripts]
        sizes = self._per_prompt([document.size("chars") for document in documents])
        counts = self._per_prompt([document.count(marker) for document in documents])
        expected = self._per_prompt([t.marks[marker.name].expected for t in transcripts])
        prompts, has_tokens = range(len(sizes)), bool(self._subject.tokens_of[marker.name])
        return (
            Tally.of(counts, sizes, prompts),
            Tally.of(expected, sizes, prompts, counted=not has_tokens),
        )

    def _set_aside(self, transcripts: Sequence[Transcript]) -> dict[str, int]:
        evidence = Evidence(self._subject.markers[0], SuiteSettings())
        for at, transcript in enumerate(transcripts):
            response = Response(transcript.answer, truncated=transcript.truncated)
            evidence.add(
                at // self._samples, transcript.request, response, Document(response.answer)
            )
        return {aside.rule: aside.count for aside in evidence.set_aside}

    def _per_prompt(self, values: Sequence[float]) -> list[float]:
        totals: list[float] = np.reshape(values, (-1, self._samples)).sum(1).tolist()
        return totals


def _fall(before: Tally, after: Tally) -> Estimate | None:
    if not (before.marks and after.size):
        return None
    # The unsteered responses show how large a burst can be, so none has to be assumed.
    burst = max(after.largest, before.largest)
    left = intervals.ratio(
        replace(after, assumed_burst=burst), replace(before, assumed_burst=burst), ERROR_RATE
    )
    return Estimate(1 - left.value, 1 - left.high, 1 - left.low)
