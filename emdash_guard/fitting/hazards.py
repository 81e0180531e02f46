"""Hazards: the probability that a token, written at some place in an answer, leads to a mark.

A penalty on hazards lands where the model commits to a habit, whatever the kind of marker. In
"plays a crucial role", that is mostly on "plays", since little else is likely to follow it.

The tokens of a marker's listed words are known in advance. Those of any other mark are learnt from
the answers. Either way, the marker itself is asked whether the token could make a mark at that
place, so a dash in code or a "Sure" in mid-answer has no hazard.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from wordfreq import zipf_frequency

from emdash_guard.markers.document import Document, marked_tokens
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.words import fold
from emdash_guard.steering.vocabulary import Vocabulary

_NEGLIGIBLE = 0.04
_COMMITTED = 0.75
"""After a token with this hazard, the rest of its mark has none: bold must still be closed."""
_AFTER_WORDS = (0.1, 0.4, 0.7)
"""How likely a phrase is to go on after one, two or more words, where no answer has shown it."""
_COMMON_ZIPF = 4.0
_PRIOR_WEIGHT = 0.5
_WELL_KNOWN = 4
"""After this many visits, the answers themselves show how a phrase ends."""
_MOST_CHECKED, _AFTER_A_MARK, _ANY_WORD = 40, 24, "lamp"
_IN_MOST_MARKS = 0.6
_WHERE_IT_LED, _WHERE_IT_DID_NOT = 0.6, 0.3
"""A written cue has at least the first hazard if a mark came of it, and else this share of its own.

So the adapter learns which commas begin a list of three, and leaves the others alone.
"""


@dataclass(frozen=True)
class Steps:
    """An answer, token by token, with what the unedited model might have written at each step."""

    prompt: str
    tokens: Sequence[int]
    pieces: Sequence[str]
    choices: Sequence[Mapping[int, float]]
    """The likely tokens, with their probabilities at the sampling temperature."""

    @cached_property
    def document(self) -> Document:
        return Document("".join(self.pieces))

    @cached_property
    def starts(self) -> list[int]:
        """Where each token begins in the text, and then where the text ends."""
        return [0, *accumulate(map(len, self.pieces))]

    def marks(self, marker: Marker) -> list[range]:
        """The steps that wrote each mark."""
        return marked_tokens(self.document, marker, self.starts[1:])

    def marked(self, markers: Iterable[Marker]) -> set[int]:
        """The steps that wrote any part of any of these markers' marks."""
        return {step for marker in markers for mark in self.marks(marker) for step in mark}

    def text(self, steps: range) -> str:
        return self.document.text[self.starts[steps.start] : self.starts[steps.stop]]


Labels = dict[tuple[int, int], float]
"""Hazards by step and token. They take the place of `Hazards.anywhere`."""


class Place(NamedTuple):
    """A step of an answer, and the probability that some token had there."""

    answer: Steps
    step: int
    chance: float


class LeadUp(NamedTuple):
    """A listed phrase that the model began, or nearly did, but has seldom finished."""

    expected: float
    """Roughly how many times the answers so far might have had it."""
    places: Sequence[Place]
    rest: str
    """The text that would finish it from any of those places."""


@dataclass(eq=False)
class _Node:
    """The first few tokens of one or more listed entries."""

    tail: str
    """The text from its last token to the end of such an entry."""
    prior: float
    children: dict[int, "_Node"] = field(default_factory=dict)
    is_end: bool = False
    visits: int = 0
    chance: float = 0.0
    """The probability of its last token, summed over the visits to its parent."""
    places: list[Place] = field(default_factory=list)
    """Where the model's own answers might have had that token."""
    hazard: float = 0.0

    def onward(self, child: "_Node") -> float:
        """The probability of going on to this child."""
        guess = _PRIOR_WEIGHT * child.prior / len(self.children)
        return (child.chance + guess) / (self.visits + _PRIOR_WEIGHT)

    def estimate(self) -> float:
        """Set the hazard of this node and of all below it."""
        onward = sum(self.onward(child) * child.estimate() for child in self.children.values())
        self.hazard = 1.0 if self.is_end else min(onward, 1.0)
        return self.hazard


@dataclass(frozen=True)
class _Cue:
    """A token that has been part of several marks that are not on a list."""

    tails: Sequence[str]
    hazard: float


class Hazards:
    """The hazards of one marker. Give it answers to `learn` from, and then `label` them."""

    def __init__(self, marker: Marker, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._marker, self._vocabulary = marker, vocabulary
        self._root = _Node("", 0)
        self._cues: dict[int, _Cue] = {}
        self._answers: list[Steps] = []
        phrasing = marker.phrasing
        self._listed = phrasing.word_list if phrasing and not phrasing.at else None
        if marker.spellings:
            for token in vocabulary.whole_marks(marker):
                self._root.children[token] = _Node(f"{vocabulary.label(token)} so", 1, is_end=True)
        elif phrasing and self._listed:
            for tokens in _tokenized([*phrasing.words, *self._listed.forms], tokenizer):
                self._add(tokens)
        self._root.estimate()

    @property
    def anywhere(self) -> dict[int, float]:
        """The hazards of the tokens that can begin a mark at any place."""
        first = self._root.children.items()
        return {token: node.hazard for token, node in first if node.hazard >= _NEGLIGIBLE}

    def learn(self, answers: Sequence[Steps], *, made_up: bool = False) -> None:
        """Estimate the hazards again, from these answers and all earlier ones."""
        for answer in answers:
            for mark in answer.marks(self._marker):
                # A model can spell a word with other tokens than the tokenizer does.
                if self._is_listed(answer, mark):
                    self._add(answer.tokens[mark.start : mark.stop])
        for answer in answers:
            for step, begun in enumerate(self._begun(answer)):
                for node in (self._root, *begun):
                    node.visits += 1
                    for token, chance in answer.choices[step].items():
                        if child := node.children.get(token):
                            child.chance += chance
                            child.places += [Place(answer, step, chance)] * (not made_up)
        self._root.estimate()
        if not (made_up or self._marker.spellings):
            self._answers += answers
            self._cues = dict(self._stand_ins()) | dict(self._learn_cues())

    @property
    def cues(self) -> dict[int, float]:
        """The hazards of the tokens that make a mark only at some places."""
        return {token: cue.hazard for token, cue in self._cues.items()}

    def lead_ups(self) -> Iterator[LeadUp]:
        """Each listed phrase, from the last of its tokens that the model has found likely."""

        def below(node: _Node, so_far: LeadUp) -> Iterator[LeadUp]:
            for token, child in node.children.items():
                own = self._vocabulary.label(token)
                if child.places and not child.is_end:
                    reached = LeadUp(sum(place.chance for place in child.places), child.places, own)
                else:
                    expected = so_far.expected * node.onward(child)
                    reached = LeadUp(expected, so_far.places, so_far.rest + own)
                if not child.is_end:
                    yield from below(child, reached)
                elif reached.places and node.visits < _WELL_KNOWN:
                    yield reached

        return below(self._root, LeadUp(0, (), ""))

    def label(self, answer: Steps) -> tuple[Labels, set[int]]:
        """The answer's hazards, and the steps at which it is too late to avoid a mark."""
        labels: Labels = {}
        anywhere = self.anywhere
        for step, begun in enumerate(self._begun(answer)):
            choices = answer.choices[step]
            options: dict[int, tuple[float, Sequence[str]]] = {
                token: (cue.hazard, cue.tails)
                for token in choices
                if (cue := self._cues.get(token))
            }
            first = ((token, self._root.children[token]) for token in choices if token in anywhere)
            for token, node in (*first, *(pair for at in begun for pair in at.children.items())):
                if node.hazard > options.get(token, (_NEGLIGIBLE,))[0]:
                    options[token] = node.hazard, [node.tail]
            for token, (hazard, tails) in options.items():
                is_possible = token not in choices or self._could_mark(answer, step, token, tails)
                labels[step, token] = hazard * is_possible
        late: set[int] = set()
        marks = answer.marks(self._marker)
        marked = {step for mark in marks for step in mark}
        for step, token in enumerate(answer.tokens):
            if token in self._cues and (hazard := labels.get((step, token), 0)) < _COMMITTED:
                weaker = hazard * _WHERE_IT_DID_NOT
                labels[step, token] = max(hazard, _WHERE_IT_LED) if step in marked else weaker
        for mark in marks:
            if cued := [step for step in mark if answer.tokens[step] in self._cues]:
                labels[cued[-1], answer.tokens[cued[-1]]] = 1.0
            if not self._is_asked_for(answer, answer.text(mark)):
                late.update(_label_written(answer, mark, labels))
        return labels, late

    def _add(self, tokens: Sequence[int]) -> None:
        node, spelt = self._root, list(map(self._vocabulary.spelling, tokens))
        for at, token in enumerate(tokens):
            if token not in node.children:
                before, tail = (
                    b"".join(x).decode(errors="replace") for x in (spelt[:at], spelt[at:])
                )
                node.children[token] = _Node(tail, _prior(before, tail))
            node = node.children[token]
        node.is_end, node.tail = True, spelt[-1].decode(errors="replace")

    def _begun(self, answer: Steps) -> Iterator[list[_Node]]:
        """At each step, the entries that the latest tokens have begun and not finished."""
        begun: list[_Node] = []
        for token in answer.tokens:
            yield begun
            reached = (node.children.get(token) for node in (self._root, *begun))
            begun = [node for node in reached if node and not node.is_end]

    def _is_listed(self, answer: Steps, mark: range) -> bool:
        return bool(self._listed and self._listed.entry(answer.text(mark)))

    def _is_asked_for(self, answer: Steps, text: str) -> bool:
        """A listed word is no habit where the prompt itself has it."""
        is_listed = self._listed and not self._marker.spellings and self._listed.entry(text)
        return bool(is_listed) and fold(text).strip() in fold(answer.prompt)

    def _could_mark(self, answer: Steps, step: int, token: int, tails: Iterable[str]) -> bool:
        """Whether the marker finds a mark at this step, if the answer goes on with a tail."""
        before, piece = answer.text(range(step)), self._vocabulary.spelling(token)
        if _is_part_of_a_character(piece):
            return True  # There is no text to ask about.
        for tail in tails:
            text = before + tail
            for start, end in Document(text).spans(self._marker):
                if start < len(before) + len(piece) and end > len(before):
                    return not self._is_asked_for(answer, text[start:end])
        return False

    def _stand_ins(self) -> Iterator[tuple[int, _Cue]]:
        """The tokens that would have been a whole mark too, such as "Absolutely" for "Sure"."""
        tried: set[int] = set()
        for answer in self._answers:
            for mark in answer.marks(self._marker):
                if self._is_listed(answer, mark):
                    continue
                after = answer.document.text[answer.starts[mark.stop] :][:_AFTER_A_MARK]
                for token in answer.choices[mark.start].keys() - tried:
                    tails = [self._vocabulary.label(token) + after]
                    is_text = not _is_part_of_a_character(self._vocabulary.spelling(token))
                    if is_text and self._could_mark(answer, mark.start, token, tails):
                        tried.add(token)
                        yield token, _Cue(tails, _COMMITTED)

    def _learn_cues(self) -> Iterator[tuple[int, _Cue]]:
        """A cue's hazard is how often it was part of a mark, out of the times that it could be."""
        inside: dict[int, list[tuple[Steps, int, str]]] = defaultdict(list)
        outside: dict[int, list[tuple[Steps, int]]] = defaultdict(list)
        count = 0
        for answer in self._answers:
            marks, text = answer.marks(self._marker), answer.document.text
            count += len(marks)
            for mark in (each for each in marks if not self._is_listed(answer, each)):
                end = answer.starts[mark.stop] + _AFTER_A_MARK
                for step in mark:
                    tail = text[answer.starts[step] : end]
                    inside[answer.tokens[step]].append((answer, step, tail))
            marked = {step for mark in marks for step in mark}
            for step, token in enumerate(answer.tokens):
                if step not in marked:
                    outside[token].append((answer, step))
        for token, found in inside.items():
            examples = found[0], found[-1]
            is_usual = len(found) >= max(count * _IN_MOST_MARKS, _WELL_KNOWN)
            if len(found) == 1 or not (is_usual or any(self._is_needed(*e) for e in examples)):
                continue
            tails, others = [tail for *_, tail in examples], outside[token]
            checked = others[:: len(others) // _MOST_CHECKED + 1]
            possible = sum(self._could_mark(*place, token, tails) for place in checked)
            missed = possible * len(others) / max(len(checked), 1)
            # One mark is left out, since a token that was seen a few times may be there by chance.
            if (hazard := (len(found) - 1) / (len(found) + missed)) >= _NEGLIGIBLE:
                yield token, _Cue(tails, hazard)

    def _is_needed(self, answer: Steps, step: int, tail: str) -> bool:
        """Whether a mark needs this token. A list of three needs its commas, and not its items."""
        piece = answer.pieces[step]
        other = " " * piece.startswith(" ") + _ANY_WORD + tail[len(piece) :]
        return not self._could_mark(answer, step, answer.tokens[step], [other])


def _is_part_of_a_character(piece: bytes) -> bool:
    return not piece.isascii() and "\ufffd" in piece.decode(errors="replace")


def _prior(before: str, rest: str) -> float:
    """A guess at how likely an entry is to go on, from the text that it has reached."""
    words = before.split() or [""]
    if rest[:1].isspace():
        return _AFTER_WORDS[min(len(words), len(_AFTER_WORDS)) - 1]
    # "Real" is mostly a word of its own, and "G" begins too many to say that "Galvanize" is coming.
    is_word = zipf_frequency(words[-1], "en") >= _COMMON_ZIPF
    return 0.05 if is_word and len(words) == 1 else min((len(before.strip()) / 6) ** 2, 0.8)


def _label_written(answer: Steps, mark: range, labels: Labels) -> range:
    """Label a written mark's own tokens, and return its steps after the model committed to it.

    Each token's hazard is at least the probability of the rest of this very mark.
    """
    rest = 1.0
    for step in reversed(mark):
        place = step, answer.tokens[step]
        labels[place] = max(labels.get(place, 0), rest)
        rest *= answer.choices[step].get(answer.tokens[step], 0)
    first = next(step for step in mark if labels[step, answer.tokens[step]] >= _COMMITTED)
    return range(first + 1, mark.stop)


def _tokenized(entries: Sequence[str], tokenizer: Any) -> Iterator[list[int]]:
    """Each entry's tokens, in its usual letter cases, after a space and at the start of a line."""
    cased = {
        form for e in map(str.strip, entries) for form in (e, e[:1].upper() + e[1:], e.title())
    }
    # With no space before it, a word in small letters is mostly the end of another word.
    starts = {"a": [f" {form}" for form in cased], "a\n": [f for f in cased if not f[0].islower()]}
    for before, texts in starts.items():
        known = tokenizer.encode(before, add_special_tokens=False)
        texts = [before + text for text in sorted(texts)]
        for tokens in tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else ():
            if tokens[: len(known)] == known and len(tokens) > len(known):
                yield tokens[len(known) :]


class Labelled(NamedTuple):
    """One step, for several markers together."""

    labels: dict[int, float] | None = None
    """Hazards by token. None where it is too late to avoid a mark."""
    total: float = 0.0
    """The probability that the unedited model sets out on a mark."""
    marker: int = 0
    """The index of the marker that has most of that."""
    is_opening: bool = False


def labels_of(every: Sequence[Hazards], answer: Steps) -> Iterator[Labelled]:
    found, anywhere = [each.label(answer) for each in every], [each.anywhere for each in every]
    late = set[int]().union(*(steps for _, steps in found))
    by_step: dict[int, dict[int, tuple[float, int]]] = defaultdict(dict)
    for step, token in set[tuple[int, int]]().union(*(labels for labels, _ in found)):
        by_step[step][token] = max(
            (labels.get((step, token), anywhere[marker].get(token, 0)), marker)
            for marker, (labels, _) in enumerate(found)
        )
    for step, choices in enumerate(answer.choices):
        totals = [0.0] * len(every)
        for token, (hazard, marker) in by_step[step].items():
            totals[marker] += hazard * choices.get(token, 0)
        labels = {token: hazard for token, (hazard, _) in by_step[step].items()}
        yield (
            Labelled()
            if step in late
            else Labelled(labels, sum(totals), totals.index(max(totals)), not step)
        )


# What takes the place of marks.

_PLAIN_ZIPF = 4.5
"""A word that is commoner than this, such as "important", is a welcome replacement."""
_FEWEST_ANSWERS, _LEAST_GAIN = 3, 1.5
_NEXT_WORD = re.compile(r"\s?([^\W\d_]+(?:-[^\W\d_]+)?)([,!]?)")


def replacements_in(
    answers: Iterable[tuple[Steps, Sequence[float]]], markers: Sequence[Marker]
) -> dict[str, int]:
    """The rare words and the opening exclamations that keep standing where a mark was likely.

    Each answer comes with its steps' total hazards. Each word is returned with its first token.
    """
    gains: dict[tuple[str, int], dict[int, float]] = defaultdict(dict)
    for number, (answer, totals) in enumerate(answers):
        text = answer.document.text
        marked = answer.marked(markers)
        for step, total in enumerate(totals):
            start = answer.starts[step]
            is_word_start = not step or text[start : start + 1].isspace()
            found = _NEXT_WORD.match(text, start) if total > _NEGLIGIBLE and is_word_start else None
            if not found or step in marked or fold(found[1]) in fold(answer.prompt):
                continue
            if found[2] if not step else zipf_frequency(found[1], "en") < _PLAIN_ZIPF:
                gains[found[1], answer.tokens[step]][number] = total
    return {
        word: token
        for (word, token), by_answer in gains.items()
        if len(by_answer) >= _FEWEST_ANSWERS and sum(by_answer.values()) >= _LEAST_GAIN
    }
