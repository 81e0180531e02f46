"""Reducing each response to its counts, and sorting them by stage, language and setting."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import regex

from emdash_guard.markers.document import Counting, Document, Unit
from emdash_guard.markers.language import language_of
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.mojibake import hides_marks
from emdash_guard.model.request import Sampling
from emdash_guard.records.prompt_fields import StoredPrompt
from emdash_guard.records.record import Record
from emdash_guard.records.replies import StoredResponse
from emdash_guard.records.selecting import field_label, label_key

# The settings that a response was generated with. Different settings are never pooled.

Setting = tuple[tuple[str, str], ...]
"""Pairs such as ("format", "chat"). What the record does not state is left out, and what it states
was not used has the value ''."""

_NEUTRAL = asdict(Sampling())
_NONE_UNLESS_STATED = {"system": "", "instruction": ""}
_FEWEST_WITH_INSTRUCTION = 3


def read_setting(record: Record, asked: StoredPrompt) -> Setting:
    stated = {}
    if (form := str(record.get("format")).strip().casefold()) in ("chat", "raw"):
        stated["format"] = form
    sampling = record.get("sampling")
    if not isinstance(sampling, dict):
        sampling = {name: record.get(name) for name in _NEUTRAL}
    if decoding := _decoding(sampling):
        stated["decoding"] = decoding
    if budget := record.get("max_tokens"):
        stated["max_tokens"] = _number(budget)
    if system := [turn.text.strip() for turn in asked.turns if turn.role == "system"]:
        stated["system"] = "\n".join(system)
    elif record.has("messages"):
        stated["system"] = ""
    for name in ("reasoning_effort", "template_args"):
        if record.has(name) and form != "raw":  # a raw completion uses no chat template
            stated[name] = field_label(record.get(name) or "")
    return tuple(stated.items())


def differences(a: Setting, b: Setting) -> list[str]:
    """The names of the settings that both state, with different values."""
    first, second = _NONE_UNLESS_STATED | dict(a), _NONE_UNLESS_STATED | dict(b)
    return [name for name, value in first.items() if second.get(name, value) != value]


def unstated(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    """The names of the settings that one side uses and the other does not state."""
    one_sided = a.keys() ^ b.keys()
    return [f for f, v in {**a, **b}.items() if v and f in one_sided - _NONE_UNLESS_STATED.keys()]


def describe(setting: Mapping[str, str]) -> str:
    def phrase(name: str, value: str) -> str:
        if name in ("format", "decoding"):
            return value
        return f"{value} tokens" if name == "max_tokens" else f"{name} {excerpt(value)}"

    return ", ".join(phrase(name, value) for name, value in setting.items() if value)


def excerpt(text: str) -> str:
    text = " ".join(text.split())
    return f'"{text}"' if len(text) <= 70 else f'"{text[:67]}..."'


def split_instructions(prompts: Collection[str]) -> dict[str, tuple[str, str]]:
    """Each of a run's prompts as (the prompt proper, the instruction that a test added).

    A run stores the two joined by a blank line. An ending is taken for an instruction when the
    rest was also asked alone, or when several prompts share it.
    """
    endings = Counter(ending for prompt in prompts for _, ending in _paragraph_splits(prompt))

    def split(prompt: str) -> tuple[str, str]:
        cuts = list(_paragraph_splits(prompt))
        alone = (cut for cut in cuts if cut[0] in prompts)
        shared = (cut for cut in cuts if endings[cut[1]] >= _FEWEST_WITH_INSTRUCTION)
        return next(alone, None) or next(shared, (prompt, ""))

    return {prompt: split(prompt) for prompt in prompts}


def _paragraph_splits(prompt: str) -> Iterator[tuple[str, str]]:
    paragraphs = prompt.rsplit("\n\n", 8)
    for at in range(1, len(paragraphs)):
        yield "\n\n".join(paragraphs[:at]).strip(), "\n\n".join(paragraphs[at:])


def _decoding(sampling: Mapping[str, Any]) -> str:
    stated = {name: _number(value) for name, value in sampling.items() if value not in (None, "")}
    parts = [
        f"{name} {value}"
        for name, value in sorted(stated.items())
        if value != _number(_NEUTRAL.get(name))
    ]
    return ", ".join(["greedy", *parts] if stated.get("temperature") == "0" else parts)


def _number(value: Any) -> str:
    """A number as text, so that 1, 1.0 and '1.0' are equal."""
    try:
        return f"{float(value):g}"
    except (TypeError, ValueError, OverflowError):
        return field_label(value)


# Which language a prompt is in, as far as its record or its script says.

UNKNOWN = "unknown"
UNSPACED = ("ja", "zh", "thai")
"""Scripts in which whitespace does not mark off words."""

_SPACED = ("latin", "cyrillic", "arabic", "devanagari", "greek", "hebrew", "bengali", "tamil")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
# A word of a spaced script weighs as much as one character of the others.
_PIECES = {
    "zh": regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]"),
    "ko": regex.compile(r"\p{Hangul}"),
    "thai": regex.compile(r"\p{Thai}"),
    **{
        name: regex.compile(rf"\p{{Script={name}}}[\p{{Script={name}}}\p{{M}}]*")
        for name in _SPACED
    },
}
_CODE = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_CHARS_READ = 2000


def declared_language(record: Record) -> str | None:
    value = record.get("lang") or record.get("language")
    return (field_label(value).casefold() or None) if value else None


def script(text: str) -> str:
    """`ja`, `zh`, `ko`, or the name of the alphabet that most of the text is in."""
    text = _CODE.sub(" ", text)[:_CHARS_READ]
    if text.isascii():
        return "latin" if any(map(str.isalpha, text)) else UNKNOWN
    weights = {name: len(piece.findall(text)) for name, piece in _PIECES.items()}
    most = max(weights, key=weights.__getitem__)
    if not weights[most]:
        return UNKNOWN
    return "ja" if most == "zh" and _KANA.search(text) else most


def script_names(seen: Iterable[tuple[str, str | None]]) -> dict[str, str]:
    """What to call each script, from (script, declared language) pairs.

    A script that is declared as one language only takes its name, so that a file that says `en`
    meets a file that does not say. Records that show no script join the only language there is.
    """
    declared: dict[str, set[str]] = defaultdict(set)
    for written_in, language in seen:
        declared[written_in].update([language] if language else [])
    names = {key: min(found) if len(found) == 1 else key for key, found in declared.items()}
    known = set(names.values()).union(*declared.values()) - {UNKNOWN}
    return names | {UNKNOWN: min(known) if len(known) == 1 else UNKNOWN}


# Counting the responses.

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
class CountOptions:
    """What to count, and what to match prompts by."""

    markers: Sequence[Marker]
    counting: Counting = "prose"
    per: Unit | None = None
    """None is words, or chars in a language that is written without spaces."""
    pair_by: str | None = None


@dataclass(slots=True)
class ResponseCounts:
    """The counts and sizes of one response, and what it is matched by. Its text is not kept."""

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
    """The count of each listed word that was seen, keyed by its marker's index and the word."""


StageResponses = dict[str, dict[Setting, list[ResponseCounts]]]
"""One stage's responses, by language and then by setting."""


def count_responses(
    responses: Iterable[tuple[str, StoredResponse]], options: CountOptions
) -> dict[str, StageResponses]:
    """Count responses, each given with its stage's name. No answer's text is kept."""
    seen = [(stage, _count(response, options)) for stage, response in responses]
    everything = [counted for _, counted in seen]
    _separate_instructions([counted for counted in everything if counted.from_run])
    scripts = {prompt: script(prompt) for prompt in {counted.prompt for counted in everything}}
    names = script_names((scripts[counted.prompt], counted.language) for counted in everything)
    declared = {
        counted.prompt: counted.language
        for counted in everything
        if counted.prompt and counted.language
    }
    stages: dict[str, StageResponses] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for stage, counted in seen:
        counted.prompt_script = scripts[counted.prompt]
        language = counted.language or declared.get(counted.prompt) or names[counted.prompt_script]
        stages[stage][language][counted.setting].append(counted)
    return {name: {k: dict(v) for k, v in groups.items()} for name, groups in stages.items()}


def _count(response: StoredResponse, options: CountOptions) -> ResponseCounts:
    record, answer = response.record, Document(response.answer, options.counting)
    units: list[Unit] = [options.per] if options.per else ["words", "chars"]
    if options.pair_by:
        labels = {options.pair_by: record.require(options.pair_by)}
    else:
        labels = {name: record.get(name) for name in PAIR_FIELDS}
    earlier = [turn.text for turn in response.asked.turns[:-1] if turn.role != "system"]
    missing: Literal["empty", "reasoning_only"] | None = None
    if not answer.text.strip():
        missing = "reasoning_only" if response.reasoning.strip() else "empty"
    needs_language = any(marker.english_only for marker in options.markers)
    return ResponseCounts(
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
        counts=tuple(answer.count(marker) for marker in options.markers),
        words=tuple(
            ((column, word), count)
            for column, marker in enumerate(options.markers)
            if answer.count(marker)
            for word, count in answer.count_by_word(marker).items()
        ),
    )


def _separate_instructions(from_runs: Sequence[ResponseCounts]) -> None:
    split = split_instructions({counted.prompt for counted in from_runs})
    for counted in from_runs:
        counted.prompt, instruction = split[counted.prompt]
        counted.setting += (("instruction", instruction),)
