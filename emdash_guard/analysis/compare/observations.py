"""Responses reduced to their counts, and sorted by stage, language and setting."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from emdash_guard.analysis.compare.languages import UNKNOWN, declared_language, script, script_names
from emdash_guard.analysis.compare.settings import Setting, read_setting, split_instructions
from emdash_guard.files.responses import StoredResponse
from emdash_guard.files.selecting import field_label, label_key
from emdash_guard.markers.document import Counting, Document, Unit
from emdash_guard.markers.language import language_of
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.mojibake import hides_marks

PAIR_FIELDS = (
    "pair",
    "prompt_idx",
    "prompt_index",
    "prompt_id",
    "question_id",
    "custom_id",
    "topic",
    "category",
)


@dataclass(frozen=True)
class Measure:
    """What to count, and what to match prompts by."""

    markers: Sequence[Marker]
    counting: Counting = "prose"
    per: Unit | None = None
    """None is words, or chars in a language that is written without spaces."""
    pair_by: str | None = None


@dataclass(slots=True)
class Observation:
    prompt: str
    """Blank if the record does not say."""
    earlier_turns: str
    labels: dict[str, str]
    """Fields that may name the prompt's topic."""
    setting: Setting
    from_run: bool
    language: str | None
    prompt_script: str
    answer_script: str
    answer_language: str | None
    """None if it is too short to tell, or if no marker is English only."""
    missing: Literal["empty", "reasoning_only"] | None
    read_from: str
    truncated: bool
    garbled: bool
    sizes: dict[Unit, int]
    counts: tuple[int, ...]
    words: tuple[tuple[tuple[int, str], int], ...]
    """The count under each (marker's place, entry of its word list) that was seen."""


Cells = dict[str, dict[Setting, list[Observation]]]
"""One stage's observations, by language and then by setting."""


def observe(responses: Iterable[tuple[str, StoredResponse]], measure: Measure) -> dict[str, Cells]:
    """Count responses, each given with its stage's name. No answer's text is kept."""
    seen = [(stage, _observe(response, measure)) for stage, response in responses]
    everything = [observation for _, observation in seen]
    _separate_instructions([observation for observation in everything if observation.from_run])
    scripts = {
        prompt: script(prompt) for prompt in {observation.prompt for observation in everything}
    }
    names = script_names(
        (scripts[observation.prompt], observation.language) for observation in everything
    )
    declared = {
        observation.prompt: observation.language
        for observation in everything
        if observation.prompt and observation.language
    }
    stages: dict[str, Cells] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for stage, observation in seen:
        observation.prompt_script = scripts[observation.prompt]
        language = (
            observation.language
            or declared.get(observation.prompt)
            or names[observation.prompt_script]
        )
        stages[stage][language][observation.setting].append(observation)
    return {name: {k: dict(v) for k, v in cells.items()} for name, cells in stages.items()}


def _observe(response: StoredResponse, measure: Measure) -> Observation:
    record, answer = response.record, Document(response.answer, measure.counting)
    units: list[Unit] = [measure.per] if measure.per else ["words", "chars"]
    if measure.pair_by:
        labels = {measure.pair_by: record.require(measure.pair_by)}
    else:
        labels = {name: record.get(name) for name in PAIR_FIELDS}
    earlier = [turn.text for turn in response.asked.turns[:-1] if turn.role != "system"]
    missing: Literal["empty", "reasoning_only"] | None = None
    if not answer.text.strip():
        missing = "reasoning_only" if response.reasoning.strip() else "empty"
    needs_language = any(marker.english_only for marker in measure.markers)
    return Observation(
        prompt=sys.intern((response.prompt or "").strip()),
        earlier_turns=sys.intern("\n".join(earlier)),
        labels={k: label_key(field_label(v)) for k, v in labels.items() if v not in (None, "")},
        setting=read_setting(record, response.asked),
        from_run=record.has("sampling") and record.has("messages"),
        language=declared_language(record),
        prompt_script=UNKNOWN,
        answer_script=script(answer.text),
        answer_language=language_of(answer.prose.text) if needs_language else None,
        missing=missing,
        read_from=sys.intern(response.read_from),
        truncated=response.truncated,
        garbled=hides_marks(answer.text) is not None,
        sizes={unit: answer.size(unit) for unit in units},
        counts=tuple(answer.count(marker) for marker in measure.markers),
        words=tuple(
            ((column, word), count)
            for column, marker in enumerate(measure.markers)
            if answer.count(marker)
            for word, count in answer.count_by_word(marker).items()
        ),
    )


def _separate_instructions(from_runs: Sequence[Observation]) -> None:
    split = split_instructions({observation.prompt for observation in from_runs})
    for observation in from_runs:
        observation.prompt, instruction = split[observation.prompt]
        observation.setting += (("instruction", instruction),)
