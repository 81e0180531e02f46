"""The prompts, ordinary text and minimal pairs that mining uses, each split in three."""

import hashlib
import importlib
import inspect
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Generic, TypeVar

from emdash_guard import shipped
from emdash_guard.config.yaml_file import load_yaml
from emdash_guard.errors import InputError
from emdash_guard.records.formats import RECORD_SUFFIXES, read_records
from emdash_guard.records.prompts import Message, Prompt, read_prompts
from emdash_guard.records.responses import read_responses

FEWEST = 9
MOST_PROMPTS = 400
MOST_PASSAGES = 200
"""The most that one split holds. A larger file only makes the selection more varied."""
PASSAGE_TOKENS = 256
"""The most tokens of a passage that are read."""

_SHIPPED = shipped.FIXTURES / "mining"
_OF_EACH_KIND = 18
_MODULES = ("argparse", "calendar", "csv", "fractions", "gettext", "shutil", "textwrap", "zipfile")
_EXTRACT = re.compile(r"(?<=\n\n).{400,700}?(?=\n\n)", re.DOTALL)
_DASH_OR_RULE = re.compile(r"[–—]|--|\*{4}|={4}")
T = TypeVar("T")


@dataclass(frozen=True)
class Splits(Generic[T]):
    """An edit is fitted on `train`, chosen on `validation`, and reported on `test`.

    The three share nothing, and are the same on every run. So `evaluate`, which reads `test`, sees
    nothing that `mine` used.
    """

    train: list[T]
    validation: list[T]
    test: list[T]
    is_shipped: bool = False

    @property
    def thirds(self) -> tuple[list[T], list[T], list[T]]:
        return self.train, self.validation, self.test


@dataclass(frozen=True)
class Pair:
    """One sentence, written with the mark and with its contrast."""

    mark: str
    contrast: str


@dataclass(frozen=True)
class TextSample:
    """A passage of ordinary text."""

    kind: str
    text: str


def prompt_splits(path: Path | None = None, without: Collection[str] = ()) -> Splits[Prompt]:
    """The prompts in `without` are left out, also where a test added an instruction to them."""
    is_shipped, path = path is None, path or _SHIPPED / "prompts.yaml"
    prompts = read_prompts(path)
    splits = _split(((p.category or "", p.text, p) for p in prompts), path, "prompts", MOST_PROMPTS)
    # They are left out after splitting, so that every other prompt stays in its split.
    barred = {start for text in without for start in (text, text.rpartition("\n\n")[0])}
    train, validation, test = ([p for p in each if p.text not in barred] for each in splits.thirds)
    if min(map(len, (train, validation, test))) < FEWEST // 3:
        raise InputError(
            f"Nearly every prompt of {path} is in the run, and an edit must not be fitted on "
            "the prompts that will test it. Give other --prompts."
        )
    return Splits(train, validation, test, is_shipped)


def fixing_splits(path: Path | None = None, without: Collection[str] = ()) -> Splits[Prompt]:
    """The user's prompts, or else two everyday requests to each of the briefs that `mine` uses."""
    own = prompt_splits(path, without)
    if path:
        return own
    thirds = []
    for everyday, briefs in zip(_everyday_thirds(), own.thirds, strict=True):
        kept = [prompt for prompt in everyday if prompt.text not in without]
        thirds.append(in_turn([kept[::2], kept[1::2], briefs]))
    train, validation, test = thirds
    return Splits(train, validation, test, is_shipped=True)


def _everyday_thirds() -> list[list[Prompt]]:
    """Requests for essays, explanations, advice, stories, business writing and conversation.

    Any stretch of a split has the same mix of them, with as few repeated forms as can be.
    """
    kinds = load_yaml(_SHIPPED / "requests.yaml").validate(list[dict[str, Any]])
    splits = []
    for third in range(3):
        placed = []
        for kind in kinds:
            forms, subjects = kind["forms"][third::3], kind["subjects"][third::3]
            texts = [
                form.format(subjects[(lap + 5 * at) % len(subjects)])
                for lap in range(len(subjects))
                for at, form in enumerate(forms)
            ]
            for at, text in enumerate(texts):
                placed.append((at / len(texts), Prompt(prompt=text, category=kind["category"])))
        splits.append([prompt for _, prompt in sorted(placed, key=lambda pair: pair[0])])
    return splits


def exchanges() -> list[list[Message]]:
    """Conversations of short tasks with short answers. Each ends on an answer."""
    return [
        [
            turn
            for subject, answer in task["answers"].items()
            for turn in (Message("user", task["ask"].format(subject)), Message("assistant", answer))
        ]
        for task in load_yaml(_SHIPPED / "exchanges.yaml").validate(list[dict[str, Any]])
    ]


def long_prompts() -> list[Prompt]:
    return read_prompts(_SHIPPED / "long-prompts.yaml")


def text_splits(path: Path | None = None) -> Splits[TextSample]:
    """Read rows with a `text` and perhaps a `kind`, or the paragraphs of a text file."""
    file = path or _SHIPPED / "ordinary.jsonl"
    whole_records = file.suffix.casefold() in RECORD_SUFFIXES
    samples = [
        TextSample(str(row.record.get("kind") or "text"), passage)
        for row in read_responses(file)
        for passage in ([row.answer] if whole_records else re.split(r"\n\s*\n", row.answer))
        if len(passage.split()) > 1 or len(passage.strip()) > 20
    ]
    samples += [] if path else _standard_library()
    splits = _split(((s.kind, s.text, s) for s in samples), file, "passages", MOST_PASSAGES)
    return replace(splits, is_shipped=path is None)


def in_rounds(samples: Sequence[TextSample], each: int) -> Iterator[list[TextSample]]:
    """Yield `each` passages of every kind at a time, so that stopping early loses no kind."""
    kinds: dict[str, list[TextSample]] = {}
    for sample in samples:
        kinds.setdefault(sample.kind, []).append(sample)
    for start in range(0, max(map(len, kinds.values())), each):
        yield [sample for kind in kinds.values() for sample in kind[start : start + each]]


def in_turn(lists: Iterable[Sequence[T]]) -> list[T]:
    """The first item of each list, then the second of each, and so on."""
    return [item for turn in zip_longest(*lists) for item in turn if item is not None]


def _standard_library() -> Iterator[TextSample]:
    """Text that people wrote, and that every machine with Python has."""
    from pydoc_data.topics import topics

    modules = (importlib.import_module(name) for name in _MODULES)
    texts = {"python_manual": topics.values(), "python_source": map(inspect.getsource, modules)}
    for kind, documents in texts.items():
        found = {match[0].strip() for text in documents for match in _EXTRACT.finditer(text)}
        plain = (text for text in found if not _DASH_OR_RULE.search(text))
        yield from (TextSample(kind, text) for text in sorted(plain, key=_hash)[:_OF_EACH_KIND])


def pair_splits(path: Path | None = None) -> Splits[Pair]:
    path = path or _SHIPPED / "pairs.jsonl"
    pairs = []
    for record in read_records(path, ("mark", "contrast")):
        mark, contrast = record.require("mark"), record.require("contrast")
        if not (isinstance(mark, str) and isinstance(contrast, str)) or mark == contrast:
            raise record.error("`mark` and `contrast` must be two different sentences.")
        pairs.append((str(record.get("lang", "")), mark, Pair(mark, contrast)))
    return _split(pairs, path, "pairs", MOST_PROMPTS)


def _split(items: Iterable[tuple[str, str, T]], path: Path, noun: str, most: int) -> Splits[T]:
    """Split (kind, text, item) rows in three, with the same mix of kinds in each split.

    The rows are ordered by a hash of their text, so their order in the file does not matter.
    """
    distinct = {text: (kind, _hash(text), item) for kind, text, item in items}
    if len(distinct) < FEWEST:
        raise InputError(
            f"{path} has {len(distinct)} different {noun}. They are split in three, for training, "
            f"validation and testing, so give at least {FEWEST}; hundreds are better."
        )
    ordered = sorted(distinct.values(), key=lambda row: row[:2])
    thirds = (sorted(ordered[start::3], key=lambda row: row[1])[:most] for start in range(3))
    train, validation, test = ([item for *_, item in split] for split in thirds)
    return Splits(train, validation, test)


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
