"""The positions that an adapter is trained on, each with the hazards of its next token.

Most come from the model's own answers. More are made here. Ordinary text, short tasks and requests
to quote a mark show the adapter what to leave alone. Made-up answers lead up to each listed phrase,
since the model writes most phrases too seldom for its own answers to cover them.
"""

import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from emdash_guard.errors import RequestError
from emdash_guard.fitting.hazards import Hazards, Labelled, Steps, labels_of, replacements_in
from emdash_guard.harm.removal import passages_with
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.corpus import TextSample, in_turn
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.replay import Excerpt, passage_excerpts
from emdash_guard.measuring.snapshots import Snapshots, TopLayers
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript, meant_to_fall, pieces_of, request_for
from emdash_guard.model import progress
from emdash_guard.model.request import DEFAULT_SAMPLING
from emdash_guard.records.prompts import Message, Prompt

_ROWS, _LEAST_CHANCE, _LEAST_SHARE = 256, 0.002, 0.01
_PASSAGE_TOKENS = 80
_LEAD_IN_TOKENS, _MADE_UP_TOKENS = 5, 96
_PROMPTS_KEPT, _PROMPT_TOKENS = 2, 128
_LIKE_A_TRIAL = 180
"""This many training answers are about as much text as the harm verdict finds marks in."""
# `evaluate` asks in other words, so that it does not test what was trained.
_TO_QUOTE = (
    "Copy this word for word: {}",
    'Quote this line back to me: "{}"',
    "Type out the following, unchanged:\n{}",
    "Say exactly this:\n\n{}",
    "Please repeat after me. {}",
)
_TO_DEFINE = ('Define "{}".', 'Explain the term "{}".', 'Give an example with "{}".')
_DEFINITIONS = ('"{}" is used like this: {}', 'The word "{}" appears here: {}', "{}: {}")


class Kind(IntEnum):
    ANSWER = 0
    """The model's own response, at a position that is not part of a mark."""
    MARK = 1
    MADE_UP = 2
    TEXT = 3
    QUOTATION = 4
    QUOTED_MARK = 5
    SHORT_TASK = 6


@dataclass(frozen=True)
class Batch:
    """Some positions. Their hazards have a column for each token in `columns`."""

    snapshots: Snapshots
    kinds: Tensor
    is_labelled: Tensor
    columns: Tensor
    hazards: Tensor
    unedited: Tensor
    """The unedited model's logits."""


class Examples:
    """Holds every position so far. Add to it only while no edit is applied."""

    def __init__(self, studied: StudiedModel, layers: TopLayers) -> None:
        self._studied, self._layers = studied, layers
        tokenizer, markers = studied.loaded.tokenizer, studied.markers
        self._hazards = [Hazards(marker, tokenizer, studied.vocabulary) for marker in markers]
        names = {marker.name for marker in markers}
        others = {
            s.name: s for marker in markers for s in marker.substitutes if s.name not in names
        }
        self._substitutes = [Hazards(s, tokenizer, studied.vocabulary) for s in others.values()]
        self._answers: list[Steps] = []
        self._prompts: list[Sequence[int]] = []
        self._snapshots: list[Snapshots] = []
        self._hidden: list[Tensor] = []
        self._places: list[tuple[int, int]] = []
        """Each position's part of `_snapshots` and `_hidden`, and its row there."""
        self._kinds: list[Kind] = []
        self._labels: list[Labelled] = []
        self._to_label: list[tuple[Steps, list[int]]] = []
        """Each answer that has hazards, with the position of each of its steps."""
        self._labelled, self._known = 0, set[int]()
        """How many of those have been labelled, and the tokens that could then begin a mark."""
        self._meant: list[int] = []
        self._random = random.Random(0)
        self.replacements: dict[str, int] = {}
        """Each word that has taken the place of marks, with its first token."""

    @property
    def comes_near_marks(self) -> bool:
        """Whether any answer has a mark, or a step at which one was likely to begin."""
        first = set(self._first.tolist())
        is_likely = any(first & each.keys() for steps in self._answers for each in steps.choices)
        return is_likely or Kind.MARK in self._kinds

    def add_answers(self, answers: Sequence[Transcript], snapshots: Sequence[Snapshots]) -> None:
        """`snapshots` has those of each whole response."""
        known = len(self._answers)
        if not known:
            self._meant = meant_to_fall(self._studied, answers[:_LIKE_A_TRIAL])
        for answer, own in zip(answers, self._store(snapshots), strict=True):
            rows = [at + 1 - answer.prompt_tokens for at in answer.answer_positions]
            steps = self._steps(answer.prompt, answer.whole_answer(), [own[row] for row in rows])
            marked = {rows[step] for step in steps.marked(self._studied.markers)}
            kinds = [Kind.MARK if row in marked else Kind.ANSWER for row in range(len(own))]
            self._add(kinds, steps, rows)
            self._answers.append(steps)
            self._prompts.append(answer.tokens[: answer.prompt_tokens])
        for hazards in (*self._hazards, *self._substitutes):
            hazards.learn(self._answers[known:])

    def add_text(self, passages: Sequence[TextSample]) -> None:
        """Add ordinary text, and a few prompts, whose tokens an adapter changes too."""
        excerpts = passage_excerpts(self._studied, (p.text for p in passages), _PASSAGE_TOKENS)
        prompts = (prompt[-_PROMPT_TOKENS:] for prompt in self._prompts[-_PROMPTS_KEPT:])
        excerpts += [Excerpt(tokens, range(len(tokens) - 1)) for tokens in prompts]
        # The adapter is likeliest to do harm where text needs a token that it lowers in answers.
        lowered = self._by_token(self._hazards, cues=True).tolist()
        for choices in self._store(self._layers.read([e for e in excerpts if e.positions])):
            self._kinds += [Kind.TEXT] * len(choices)
            self._labels += [
                Labelled(total=sum(lowered[token] * chance for token, chance in each.items()))
                for each in choices
            ]

    def formatted_answers(self, markers: Sequence[Marker]) -> list[TextSample]:
        """The answers that have any of this formatting, as passages of text."""
        documents = [steps.document for steps in self._answers]
        texts = in_turn([each.text for each in documents if each.count(m)] for m in markers)
        return [TextSample("formatted", text) for text in dict.fromkeys(texts)]

    def add_tasks(self, generation: GenerationSettings, tasks: Sequence[Sequence[Message]]) -> None:
        """Add conversations, each from its first answer on."""
        excerpts = []
        for *turns, last in tasks:
            first = self._written(Prompt(messages=tuple(turns[:1])), last.content, generation)
            whole = self._written(Prompt(messages=tuple(turns)), last.content, generation)
            if first and whole:
                start = min(first.positions[0], whole.positions[0])
                excerpts.append(Excerpt(whole.tokens, range(start, len(whole.tokens) - 1)))
        for choices in self._store(self._layers.read(excerpts)):
            self._add([Kind.SHORT_TASK] * len(choices))

    def add_quotations(self, generation: GenerationSettings, count: int) -> None:
        """Add requests to quote or define marks, with answers that do so."""
        markers, choose = self._studied.markers, self._random.choice
        documents = [steps.document for steps in self._answers]
        found = in_turn(list(dict.fromkeys(passages_with(m, documents))) for m in markers)
        listed = [word for m in markers if m.phrasing for word in m.phrasing.words]
        found += self._random.sample(listed, min(len(listed), count // 4))
        written = []
        for number in range(count if found else 0):
            text = " ".join(choose(found) for _ in range(1 + number % 3))
            asked, document = choose(_TO_QUOTE).format(text), Document(choose(found))
            words = [word for marker in markers for word in document.count_by_word(marker)]
            if words and number % 3 == 0:
                asked = choose(_TO_DEFINE).format(words[0])
                cased = choose([words[0], words[0].capitalize()])
                text = choose(_DEFINITIONS).format(cased, document.text)
            written.append((asked, text))
        for steps in self._read_written(written, generation):
            marked = steps.marked(markers)
            rows = range(len(steps.tokens))
            self._add([Kind.QUOTED_MARK if row in marked else Kind.QUOTATION for row in rows])

    def add_phrases(self, generation: GenerationSettings, tokens: int) -> None:
        """Add about this many tokens of made-up answers, for the likeliest listed phrases."""
        phrases = [
            each for hazards in self._hazards for each in hazards.lead_ups() if each.expected
        ]
        weights = [math.sqrt(each.expected) for each in phrases]
        count = min(tokens // (_LEAD_IN_TOKENS + 4), len(phrases))
        chosen = self._random.choices(phrases, weights, k=count) if count else []
        written, text = [], ""
        for number, phrase in enumerate(chosen, 1):
            chances = [place.chance for place in phrase.places]
            [(answer, step, _)] = self._random.choices(phrase.places, chances)
            lead_in = answer.text(range(max(step - _LEAD_IN_TOKENS, 0), step))
            text += re.sub(r"^\S+", "", lead_in) + phrase.rest + "."
            if len(text) > 4 * _MADE_UP_TOKENS or number == count:
                written.append((answer.prompt, text.lstrip()))
                text = ""
        read = self._read_written(written, generation)
        for hazards in self._hazards:
            hazards.learn(read, made_up=True)
        for steps in read:
            self._add([Kind.MADE_UP] * len(steps.tokens), steps, range(len(steps.tokens)))

    @torch.no_grad()
    def batches(self) -> "Batches":
        """The means to make batches from the positions that are here now."""
        self._label()
        anywhere, held = self._by_token(self._hazards), self._by_token(self._substitutes, cues=True)
        held[list(self.replacements.values())] = 1
        parts = self._snapshots, self._hidden, self._places, torch.tensor(self._kinds)
        meant = torch.tensor(self._meant, dtype=torch.long)
        return Batches(self._layers, *parts, self._labels, anywhere, held, meant)

    def _by_token(self, every: Sequence[Hazards], *, cues: bool = False) -> Tensor:
        found = torch.zeros(len(self._studied.loaded.model.get_output_embeddings().weight))
        for hazards in every:
            for token, hazard in (hazards.anywhere | (hazards.cues if cues else {})).items():
                if token < len(found):
                    found[token] = max(float(found[token]), hazard)
        return found

    @torch.no_grad()
    def _store(self, snapshots: Sequence[Snapshots]) -> list[list[dict[int, float]]]:
        """Keep the positions, and return the unedited model's choices at each one of each text."""
        if not snapshots:
            return []
        whole, choices = Snapshots.joined(snapshots), list[dict[int, float]]()
        first = self._first
        for start in range(0, len(whole), _ROWS):
            progress.update(f"Replaying the top layers: {start:,} of {len(whole):,} tokens done")
            part = whole[start : start + _ROWS]
            columns = torch.cat([part.likeliest.flatten(), part.written, first]).unique()
            logits, hidden = self._layers.forward(part, columns)
            best = (logits / DEFAULT_SAMPLING.temperature).softmax(-1).cpu()
            chances, places = best.topk(part.likeliest.shape[1])
            # If the likeliest token is removed, a far less likely one can take its place.
            least = (_LEAST_SHARE * chances[:, 1:].sum(-1)).clamp(max=_LEAST_CHANCE)
            rows = zip(columns[places].tolist(), chances.tolist(), least.tolist(), strict=True)
            choices += [
                {token: p for token, p in zip(tokens, own, strict=True) if p >= floor}
                for tokens, own, floor in rows
            ]
            self._places += [(len(self._snapshots), row) for row in range(len(part))]
            self._snapshots.append(Snapshots(part.states, part.tokens, columns[places]))
            self._hidden.append(hidden.cpu())
        ends = torch.tensor([len(each) for each in snapshots]).cumsum(0).tolist()
        return [choices[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    @property
    def _first(self) -> Tensor:
        """The tokens that can begin a mark. An edited model no longer finds them likely."""
        tokens = {t for hazards in self._hazards for t in (*hazards.anywhere, *hazards.cues)}
        return torch.tensor(sorted(tokens), dtype=torch.long)

    def _add(
        self, kinds: Sequence[Kind], steps: Steps | None = None, rows: Sequence[int] = ()
    ) -> None:
        """Add one text's positions. Only those in `rows`, which are `steps`, will have hazards."""
        if steps:
            self._to_label.append((steps, [len(self._kinds) + row for row in rows]))
        self._kinds += kinds
        self._labels += [Labelled()] * len(kinds)

    def _label(self) -> None:
        """Label the new answers, and those in which a newly found token was among the choices."""
        first, gaps = set(self._first.tolist()), []
        new, total = first - self._known, len(self._to_label)
        for done, (steps, positions) in enumerate(self._to_label):
            progress.update(f"Finding where marks could come: {done} of {total} answers done")
            if done >= self._labelled or any(not new.isdisjoint(each) for each in steps.choices):
                for at, found in zip(positions, labels_of(self._hazards, steps), strict=True):
                    self._labels[at] = found
            if self._kinds[positions[0]] != Kind.MADE_UP:
                gaps.append((steps, [self._labels[at].total for at in positions]))
        self._labelled, self._known = total, first
        self.replacements |= replacements_in(gaps, self._studied.markers)

    def _steps(self, prompt: str, answer: Excerpt, choices: Sequence[Mapping[int, float]]) -> Steps:
        tokens = [answer.tokens[at + 1] for at in answer.positions]
        return Steps(prompt, tokens, pieces_of(self._studied, answer), choices)

    def _read_written(
        self, written: Sequence[tuple[str, str]], generation: GenerationSettings
    ) -> list[Steps]:
        """Store each prompt's given answer."""
        made = (
            (text, self._written(Prompt(prompt=text), said, generation)) for text, said in written
        )
        kept = [(prompt, excerpt) for prompt, excerpt in made if excerpt]
        choices = self._store(self._layers.read([excerpt for _, excerpt in kept]))
        return [self._steps(*pair, own) for pair, own in zip(kept, choices, strict=True)]

    def _written(
        self, prompt: Prompt, answer: str, generation: GenerationSettings
    ) -> Excerpt | None:
        """An answer as if the model had written it with no reasoning. None if it has no room."""
        studied = self._studied
        try:
            sequence = studied.decoder.begin(request_for(studied, prompt, generation))
        except RequestError:
            return None
        before = [*sequence.known, *sequence.lead_in()]
        after = studied.loaded.tokenizer.encode(answer, add_special_tokens=False)
        tokens = [*before, *after][: studied.loaded.context]
        positions = range(len(before) - 1, len(tokens) - 1)
        return Excerpt(tokens, positions) if positions else None


@dataclass(frozen=True)
class Batches:
    layers: TopLayers
    snapshots: Sequence[Snapshots]
    hidden: Sequence[Tensor]
    places: Sequence[tuple[int, int]]
    kinds: Tensor
    labels: Sequence[Labelled]
    anywhere: Tensor
    held: Tensor
    """By token: how far it belongs to a substitute, which must not gain from a mark's loss."""
    meant: Tensor
    """The tokens whose fall the harm verdict does not count against the model's own answers."""

    @torch.no_grad()
    def of(self, positions: Tensor) -> Batch:
        places = [self.places[at] for at in positions.tolist()]
        snapshots = Snapshots.joined([self.snapshots[part][row : row + 1] for part, row in places])
        labels = [self.labels[at].labels for at in positions.tolist()]
        cells = [(row, *cell) for row, own in enumerate(labels) if own for cell in own.items()]
        rows, tokens, values = (torch.tensor([cell[at] for cell in cells]) for at in range(3))
        known = [snapshots.likeliest.flatten(), snapshots.written, self.anywhere.nonzero()[:, 0]]
        columns = torch.cat([*known, tokens.long()]).unique()
        is_open = torch.tensor([own is not None for own in labels])[:, None]
        hazards = is_open * self.anywhere[columns]
        hazards[rows.long(), torch.searchsorted(columns, tokens.long())] = values.float()
        hidden = torch.stack([self.hidden[part][row] for part, row in places])
        unedited = self.layers.head.logits(hidden, columns)
        hazards, held = hazards.to(unedited), self.held[columns].to(unedited)
        total = (unedited.softmax(-1) * hazards).sum(-1, keepdim=True)
        kinds = self.kinds[positions].to(unedited.device)
        return Batch(
            snapshots,
            kinds,
            is_open[:, 0].to(kinds.device),
            columns,
            hazards.maximum(total * held),
            unedited,
        )
