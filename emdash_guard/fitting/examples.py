"""The positions that an adapter is trained on, each with the hazards of its next token.

Most come from the model's own answers. Three more kinds are made here. Ordinary text and requests
to quote a mark show the adapter what to leave alone. Made-up answers lead up to each listed phrase,
since the model writes most phrases too seldom for its own answers to cover them.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from emdash_guard.errors import RequestError
from emdash_guard.fitting.hazards import Hazards, Steps, labels_of, replacements_in
from emdash_guard.harm.removal import passages_with
from emdash_guard.markers.document import Document
from emdash_guard.measuring.corpus import TextSample, in_turn
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.replay import Excerpt
from emdash_guard.measuring.snapshots import Snapshots, TopLayers
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript, pieces_of, request_for
from emdash_guard.model import progress
from emdash_guard.model.request import DEFAULT_SAMPLING
from emdash_guard.records.prompts import Prompt

_ROWS, _LEAST_CHANCE = 256, 0.002
_PASSAGE_TOKENS = 56
_LEAD_IN_TOKENS, _MADE_UP_TOKENS = 5, 96
_PROMPTS_KEPT = 3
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


@dataclass(frozen=True)
class Batch:
    """Some positions. Their hazards have a column for each token in `columns`."""

    snapshots: Snapshots
    kinds: Tensor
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
        others = {s.name: s for marker in markers for s in marker.substitutes if s.name not in names}
        self._substitutes = [Hazards(s, tokenizer, studied.vocabulary) for s in others.values()]
        self._answers: list[tuple[Transcript, Steps]] = []
        self._new: list[tuple[Snapshots, Tensor]] = []
        self._snapshots: list[Snapshots] = []
        self._hidden: list[Tensor] = []
        self._places: list[tuple[int, int]] = []
        """Each position's part of `_snapshots` and `_hidden`, and its row there."""
        self._kinds: list[Kind] = []
        self._labels: list[Mapping[int, float] | None] = []
        """The exceptions to `Hazards.anywhere`. None where no token has a hazard."""
        self._gaps: list[tuple[Steps, list[float]]] = []
        self._random = random.Random(0)
        self.totals: list[float] = []
        """At each position, the probability that the unedited model sets out on a mark."""
        self.replacements: dict[str, int] = {}
        """Each word that has taken the place of marks, with its first token."""

    @property
    def kinds(self) -> Tensor:
        return torch.tensor(self._kinds)

    def add_answers(self, answers: Sequence[Transcript], snapshots: Sequence[Snapshots]) -> None:
        """`snapshots` has those of each whole response."""
        choices = self._store(snapshots)
        read = []
        for answer, own in zip(answers, choices, strict=True):
            rows = [at + 1 - answer.prompt_tokens for at in answer.answer_positions]
            steps = self._steps(answer.prompt, answer.whole_answer(), [own[row] for row in rows])
            read.append((steps, rows, len(own)))
            self._answers.append((answer, steps))
        for hazards in (*self._hazards, *self._substitutes):
            hazards.learn([steps for steps, _, _ in read])
        for done, (steps, rows, length) in enumerate(read):
            progress.update(f"Finding where marks could come: {done} of {len(read)} answers done")
            marks = (mark for marker in self._studied.markers for mark in steps.marks(marker))
            marked = {rows[step] for mark in marks for step in mark}
            kinds = [Kind.MARK if row in marked else Kind.ANSWER for row in range(length)]
            self._gaps.append((steps, self._label(kinds, steps, rows)))
        self.replacements |= replacements_in(self._gaps, self._studied.markers)

    def add_text(self, passages: Sequence[TextSample]) -> None:
        """Add ordinary text, and a few prompts, whose tokens an adapter changes too."""
        loaded = self._studied.loaded
        most = min(_PASSAGE_TOKENS, loaded.context or _PASSAGE_TOKENS)
        texts = [loaded.tokenizer.encode(each.text, verbose=False)[:most] for each in passages]
        texts += [t.tokens[: t.prompt_tokens][:512] for t, _ in self._answers[:_PROMPTS_KEPT]]
        excerpts = [Excerpt(tokens, range(len(tokens) - 1)) for tokens in texts if len(tokens) > 1]
        for choices in self._store(self._layers.read(excerpts)):
            self._label([Kind.TEXT] * len(choices))

    def add_quotations(self, generation: GenerationSettings, count: int) -> None:
        """Add requests to quote or define marks, with answers that do so."""
        markers, choose = self._studied.markers, self._random.choice
        documents = [steps.document for _, steps in self._answers]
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
            marked = {step for marker in markers for mark in steps.marks(marker) for step in mark}
            rows = range(len(steps.tokens))
            self._label([Kind.QUOTED_MARK if row in marked else Kind.QUOTATION for row in rows])

    def add_phrases(self, generation: GenerationSettings, tokens: int) -> None:
        """Add about this many tokens of made-up answers, for the likeliest listed phrases."""
        written, text = [], ""
        for transcript, piece in self._lead_ups(tokens):
            text += piece
            if len(text) > 4 * _MADE_UP_TOKENS:
                written.append((transcript.prompt, text.lstrip()))
                text = ""
        written += [(self._answers[0][0].prompt, text.lstrip())] if text else []
        read = self._read_written(written, generation)
        for hazards in self._hazards:
            hazards.learn(read)
        for steps in read:
            self._label([Kind.MADE_UP] * len(steps.tokens), steps, range(len(steps.tokens)))

    @torch.no_grad()
    def batches(self) -> "Batches":
        """The means to make batches from the positions that are here now."""
        anywhere, held = self._by_token(self._hazards), self._by_token(self._substitutes, cues=True)
        held[list(self.replacements.values())] = 1
        parts = self._snapshots, self._hidden, self._places
        return Batches(self._layers, *parts, self.kinds, self._labels, anywhere, held)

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
        for start in range(0, len(whole), _ROWS):
            progress.update(f"Replaying the top layers: {start:,} of {len(whole):,} tokens done")
            part = whole[start : start + _ROWS]
            columns = torch.cat([part.likeliest.flatten(), part.written, self._first]).unique()
            logits, hidden = self._layers.forward(part, columns)
            best = (logits / DEFAULT_SAMPLING.temperature).softmax(-1).cpu()
            chances, places = best.topk(part.likeliest.shape[1])
            rows = zip(columns[places].tolist(), chances.tolist(), strict=True)
            choices += [
                {token: p for token, p in zip(*row, strict=True) if p >= _LEAST_CHANCE}
                for row in rows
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

    def _label(
        self, kinds: Sequence[Kind], steps: Steps | None = None, rows: Sequence[int] = ()
    ) -> list[float]:
        """Label one text's positions. `rows` are those of `steps`, whose totals are returned."""
        labels: list[Mapping[int, float] | None] = [None] * len(kinds)
        totals = [0.0] * len(kinds)
        for row, found in zip(rows, labels_of(self._hazards, steps) if steps else (), strict=True):
            labels[row], totals[row] = found
        self._kinds += kinds
        self._labels += labels
        self.totals += totals
        return [totals[row] for row in rows]

    def _steps(
        self, prompt: str, answer: Excerpt, choices: Sequence[Mapping[int, float]]
    ) -> Steps:
        tokens = [answer.tokens[at + 1] for at in answer.positions]
        return Steps(prompt, tokens, pieces_of(self._studied, answer), choices)

    def _read_written(
        self, written: Sequence[tuple[str, str]], generation: GenerationSettings
    ) -> list[Steps]:
        """Store each prompt's given answer, as if the model had written it with no reasoning."""
        studied, excerpts, prompts = self._studied, [], []
        for prompt, answer in written:
            try:
                sequence = studied.decoder.begin(
                    request_for(studied, Prompt(prompt=prompt), generation)
                )
            except RequestError:  # It is too long for the model's context.
                continue
            before = [*sequence.known, *sequence.lead_in()]
            after = studied.loaded.tokenizer.encode(answer, add_special_tokens=False)
            tokens = [*before, *after][: studied.loaded.context]
            if len(tokens) > len(before):
                excerpts.append(Excerpt(tokens, range(len(before) - 1, len(tokens) - 1)))
                prompts.append(prompt)
        choices = self._store(self._layers.read(excerpts))
        return list(map(self._steps, prompts, excerpts, choices))

    def _lead_ups(self, tokens: int) -> Iterator[tuple[Transcript, str]]:
        """The start of each listed phrase, after a few words on which the model might begin it."""
        phrases = [phrase for hazards in self._hazards for phrase in hazards.phrases()]
        wanted = {token for token, _ in phrases}
        places: dict[int, list[tuple[float, int, int]]] = defaultdict(list)
        for number, (_, steps) in enumerate(self._answers):
            for step, choices in enumerate(steps.choices):
                for token in choices.keys() & wanted:
                    places[token].append((choices[token], number, step))
        uses = Counter(token for token, _ in phrases)
        mass = {token: sum(chance for chance, _, _ in found) for token, found in places.items()}
        phrases = [phrase for phrase in phrases if phrase[0] in places]
        phrases.sort(key=lambda phrase: -mass[phrase[0]] / uses[phrase[0]])
        count = min(tokens // (_LEAD_IN_TOKENS + 4), 3 * len(phrases))
        chosen = [phrases[number % len(phrases)] for number in range(count)]
        self._random.shuffle(chosen)
        for token, text in chosen:
            weights = [chance for chance, _, _ in places[token]]
            [(_, number, step)] = self._random.choices(places[token], weights)
            transcript, steps = self._answers[number]
            lead_in = steps.text(range(max(step - _LEAD_IN_TOKENS, 0), step))
            yield transcript, re.sub(r"^\S+", "", lead_in) + text + " it."


@dataclass(frozen=True)
class Batches:
    layers: TopLayers
    snapshots: Sequence[Snapshots]
    hidden: Sequence[Tensor]
    places: Sequence[tuple[int, int]]
    kinds: Tensor
    labels: Sequence[Mapping[int, float] | None]
    anywhere: Tensor
    held: Tensor
    """By token: how far it belongs to a substitute, which must not gain from a mark's loss."""

    @torch.no_grad()
    def of(self, positions: Tensor) -> Batch:
        places = [self.places[at] for at in positions.tolist()]
        snapshots = Snapshots.joined([self.snapshots[part][row : row + 1] for part, row in places])
        labels = [self.labels[at] for at in positions.tolist()]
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
        return Batch(snapshots, kinds, columns, hazards.maximum(total * held), unedited)
