"""Measuring a steered model against the unsteered one, on the same prompts and seeds."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import fisher_exact

from emdash_guard.errors import BackendError
from emdash_guard.gate.evidence import Evidence
from emdash_guard.gate.schema import SuiteSettings
from emdash_guard.harm.divergence import DamageMeter
from emdash_guard.harm.outcome import BeforeAfter, Damage, LiteralUse, Outcome, Removal
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript, generate, request_for, respond
from emdash_guard.model.request import Response, Sampling
from emdash_guard.records.prompts import Prompt
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate, Tally
from emdash_guard.stats.means import pooled_mean
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.steering import UNSTEERED, Steering

_EXAMPLES = 4


class Trial:
    """Samples the unsteered model once, and compares each kind of steering with those answers."""

    def __init__(
        self,
        studied: StudiedModel,
        prompts: Sequence[Prompt],
        text: DamageMeter,
        generation: GenerationSettings,
        samples: int = 1,
    ) -> None:
        self._studied, self._prompts, self._text = studied, prompts, text
        self._generation, self._samples = generation, samples
        self.transcripts = generate(studied, prompts, generation, range(samples))
        """The unsteered model's responses."""
        if not any(Document(transcript.answer).size("chars") for transcript in self.transcripts):
            raise BackendError(
                "The unsteered model gave no answers, so there is nothing to measure."
            )
        self.unsteered = self._outcome("unsteered", UNSTEERED, self.transcripts, None)

    def run(
        self, name: str, steering: Steering, *, damage: Damage | None = None, literal: bool = False
    ) -> tuple[Outcome, list[BeforeAfter]]:
        """Measure one kind of steering, and pick a few answers to show before and after it.

        Pass `damage` if it has been measured already. With `literal`, the model is also given
        prompts that call for the marks.
        """
        samples = range(self._samples)
        after = generate(self._studied, self._prompts, self._generation, samples, steering)
        damage = damage or (self._text.damage(steering.edit) if steering.edit else None)
        # Show the first answers that had a mark, whether or not steering removed it.
        pairs = zip(self.transcripts, after, strict=True)
        marked = {b.prompt: (b, a) for b, a in pairs if any(m.written for m in b.marks.values())}
        examples = [
            BeforeAfter(prompt=b.prompt, before=b.answer, after=a.answer)
            for b, a in list(marked.values())[:_EXAMPLES]
        ]
        return self._outcome(name, steering, after, damage, literal=literal), examples

    def degrades_answers(self, outcome: Outcome) -> bool:
        """Whether the gate would exclude clearly more of these answers than of the unsteered ones.

        A broken model can look like a success: one that only loops writes no marks either.
        """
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
        studied = self._studied
        removals = [self._removal(marker, transcripts) for marker in studied.markers]
        for at, marker in enumerate(studied.markers if literal else ()):
            uses = literal_uses(studied, marker, self.transcripts, self._generation, steering)
            removals[at] = removals[at].model_copy(update={"literal": uses})
        lengths = self._per_prompt([len(t.answer) for t in transcripts])
        return Outcome(
            name=name,
            neurons=len(steering.edit.neurons),
            length=pooled_mean(lengths, [self._samples] * len(lengths)),
            unanswered=sum(not t.answer.strip() for t in transcripts),
            perplexity=damage.perplexity if damage else None,
            kl=damage.kl if damage else None,
            markers=removals,
            damage=damage,
            set_aside=self._excluded(transcripts),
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
            instead=written_instead(self._studied, marker, self.transcripts, transcripts),
        )

    def _tallies(self, marker: Marker, transcripts: Sequence[Transcript]) -> tuple[Tally, Tally]:
        """The written marks and the expected ones. The samples of a prompt count as one unit."""
        documents = [Document(t.answer) for t in transcripts]
        sizes = self._per_prompt([document.size("chars") for document in documents])
        counts = self._per_prompt([document.count(marker) for document in documents])
        expected = self._per_prompt([t.marks[marker.name].expected for t in transcripts])
        prompts, has_tokens = range(len(sizes)), bool(self._studied.tokens_of[marker.name])
        return (
            Tally.of(counts, sizes, prompts),
            Tally.of(expected, sizes, prompts, counted=not has_tokens),
        )

    def _excluded(self, transcripts: Sequence[Transcript]) -> dict[str, int]:
        """How many answers the gate would exclude from a test of any of the markers, by rule."""
        tests = [Evidence(marker, SuiteSettings()) for marker in self._studied.markers]
        for at, transcript in enumerate(transcripts):
            response = Response(transcript.answer, truncated=transcript.truncated)
            document = Document(response.answer)
            for evidence in tests:
                evidence.add(at // self._samples, transcript.request, response, document)
        # An answer counts once, even where the tests would exclude it under different rules.
        by_answer = zip(*(evidence.rules for evidence in tests), strict=True)
        counts = Counter[str](min(filter(None, rules)) for rules in by_answer if any(rules))
        return dict(counts.most_common())

    def _per_prompt(self, values: Sequence[float]) -> list[float]:
        totals: list[float] = np.reshape(values, (-1, self._samples)).sum(1).tolist()
        return totals


def _fall(before: Tally, after: Tally) -> Estimate | None:
    """The share of the rate that is gone. None if there was nothing to remove or to count in."""
    if not (before.marks and after.size):
        return None
    # The unsteered responses show how many marks one prompt can bring, so that is not guessed.
    burst = max(after.largest, before.largest)
    left = intervals.ratio(
        replace(after, assumed_burst=burst), replace(before, assumed_burst=burst), ERROR_RATE
    )
    return Estimate(1 - left.value, 1 - left.high, 1 - left.low)


# What a steered model writes in place of its marks.

NEAR_FORMS = "near_forms"
_LISTED = 6
_WORD = re.compile(r"\w+")
_FIRST_WORD_OR_SIGN = re.compile(r"\w[\w'’]*|[^\w\s]+|\n")


def substitutes(marker: Marker, documents: Sequence[Document]) -> dict[str, int]:
    """Count the marker's substitutes, and near forms of its words, such as "vibrantly"."""
    counts = {other.name: sum(d.count(other) for d in documents) for other in marker.substitutes}
    if marker.spellings or not (marker.phrasing and marker.phrasing.words):
        return counts
    listed = (word.casefold() for word in marker.phrasing.words if word.isalpha())
    stems = tuple({word[: max(5, len(word) - 2)] for word in listed if len(word) >= 5})
    words = Counter(word for d in documents for word in _WORD.findall(d.prose.text.casefold()))
    entry = marker.phrasing.word_list.entry
    near = sum(n for word, n in words.items() if word.startswith(stems) and not entry(word))
    return counts | {NEAR_FORMS: near}


def written_instead(
    studied: StudiedModel, marker: Marker, before: Sequence[Transcript], after: Sequence[Transcript]
) -> dict[str, int]:
    """Count what stands in a mark's place, where a pair of answers first differs at that mark.

    Both answers were drawn with the same seed, so they are usually the same up to a mark.
    """
    found = Counter[str]()
    for plain, steered in zip(before, after, strict=True):
        pairs = enumerate(zip(plain.tokens, steered.tokens, strict=False))
        parting = next((at for at, (one, other) in pairs if one != other), 0)
        gone = parting - 1 not in steered.marks[marker.name].written
        if gone and parting - 1 in plain.marks[marker.name].written:
            spelt = b"".join(map(studied.vocabulary.spelling, steered.tokens[parting:][:6]))
            first = _FIRST_WORD_OR_SIGN.search(spelt.decode(errors="replace"))
            found[first[0] if first else "the end"] += 1
    return dict(found.most_common(_LISTED))


# Whether a steered model can still write a mark when a prompt calls for it.

_ASKED = 10
_TOKENS = 32
_QUOTE = "Repeat this text exactly, and write nothing else:\n\n{}"
_DEFINE = 'What does "{}" mean? Use it in a sentence.'
_BEFORE, _AFTER = re.compile(r"(?:[^\s.!?]+ +){0,6}[^\s.!?]*\Z"), re.compile(r"\S*(?: +\S+){0,3}")


def literal_uses(
    studied: StudiedModel,
    marker: Marker,
    answers: Sequence[Transcript],
    generation: GenerationSettings,
    steering: Steering,
) -> dict[str, LiteralUse]:
    """Ask the model to quote marks from `answers`, and to define the words among them."""
    documents = [Document(transcript.answer) for transcript in answers]
    words = sum((document.count_by_word(marker) for document in documents), Counter[str]())
    tasks = {
        "quote": [_QUOTE.format(text) for text in dict.fromkeys(_passages(marker, documents))],
        "define": [_DEFINE.format(word) for word, _ in words.most_common() if not marker.spellings],
    }
    short, uses = replace(generation, max_tokens=_TOKENS), {}
    for task, prompts in tasks.items():
        asked = [request_for(studied, Prompt(prompt=text), short) for text in prompts[:_ASKED]]
        requests = [replace(r, sampling=Sampling()) for r in asked if r.format == "chat"]
        if requests:
            before, after = (
                [Document(t.answer).count(marker) for t in respond(studied, requests, each)]
                for each in (UNSTEERED, steering)
            )
            tally = Tally.of(after, [1] * len(after), range(len(after)))
            uses[task] = LiteralUse(
                asked=len(requests),
                unsteered=sum(map(bool, before)),
                steered=tally.carrying,
                share=intervals.share(tally, ERROR_RATE),
            )
    return uses


def _passages(marker: Marker, documents: Sequence[Document]) -> Iterator[str]:
    """Each answer's first mark, with a few words on either side."""
    for document in documents:
        for start, end in document.spans(marker)[:1]:
            before = _BEFORE.search(document.text[max(start - 80, 0) : start])
            after = _AFTER.match(document.text, end)
            assert before
            assert after
            yield (before[0] + document.text[start:end] + after[0]).strip()
