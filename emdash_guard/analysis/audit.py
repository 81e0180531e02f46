"""Auditing preference or SFT data for the marks that it would teach, in one pass."""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal

from emdash_guard.analysis.score import Score
from emdash_guard.errors import InputError
from emdash_guard.markers.document import Counting, Document, Unit
from emdash_guard.markers.marker import Marker
from emdash_guard.records.fields import PAIRS, Shape
from emdash_guard.records.formats import RECORD_SUFFIXES, datasets_library, json_like, read_records
from emdash_guard.records.logs import join_turns
from emdash_guard.records.prompt_fields import read_stored_prompt
from emdash_guard.records.record import Record, Wanted, peek
from emdash_guard.records.replies import StoredResponse, read_replies, without_shared_prompt
from emdash_guard.records.reply_field import UnclearFieldError, find_shape
from emdash_guard.records.responses import (
    RUN_FILE,
    replies_by_record,
    responses_file,
)
from emdash_guard.records.selecting import NO_VALUE, Grouper, Where, selected
from emdash_guard.stats.intervals import PER, Estimate
from emdash_guard.stats.significance import Differences, holm
from emdash_guard.stats.verdicts import ERROR_RATE

# The result of an audit. Each `rate` is the mean of the answers' rates, per 1,000 units.

Kind = Literal["preference", "sft"]
Verdict = Literal["chosen", "rejected", "ranks_only", "unclear", "not_seen", "no_evidence"]


@dataclass(frozen=True)
class Contributor:
    """A record that adds much to a marker's count."""

    where: str
    prompt: str
    counts: dict[str, int]
    """The count of marks on each side."""
    excerpt: str
    """The text around a mark, on the side that has more."""


@dataclass(frozen=True)
class MarkerUsage:
    """One marker on one side."""

    count: int
    share: float | None
    rate: float | None
    pooled_rate: float | None


@dataclass(frozen=True)
class PairedTest:
    difference: Estimate | None
    """The rate in the chosen answers minus the rate in the rejected ones."""
    higher_in_chosen: int
    higher_in_rejected: int
    wilcoxon_p: float | None
    rank_biserial: float | None
    corrected_p: float | None
    verdict: Verdict


@dataclass(frozen=True)
class MarkerFinding:
    marker: str
    sides: dict[str, MarkerUsage]
    """`chosen` and `rejected`, or in SFT data `response`."""
    test: PairedTest | None
    """None in SFT data."""
    top: list[Contributor]


@dataclass(frozen=True)
class AuditGroup:
    name: str
    records: int
    counted: int
    empty: int
    """Records in which a side has no answer."""
    no_prose: int
    """Records in which a side has no prose, such as an answer that is only code."""
    identical: int
    """Counted pairs whose two answers are the same."""
    garbled: int
    mean_size: dict[str, float | None]
    """The mean size of an answer on each side."""
    findings: list[MarkerFinding]


@dataclass(frozen=True)
class Audit:
    kind: Kind
    read_from: dict[str, str]
    """By side, the field that held the answers."""
    counting: Counting
    per: Unit
    alpha: float
    groups: list[AuditGroup]


# Streaming training data from a file, a folder of shards, or the `datasets` library.

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (*RECORD_SUFFIXES, ".gz", ".zst", ".arrow", ".txt")


def read_source(
    source: str, wanted: Wanted, split: str | None = None, config: str | None = None
) -> Iterator[Record]:
    path = Path(source).expanduser()
    if path.is_dir() and not (path / RUN_FILE).is_file():
        by_library = split is not None or config is not None
        return _stream(str(path), split, config) if by_library else read_records(path, wanted)
    if not path.exists() and _is_hub_id(source):
        return _stream(source, split, config)
    if split is not None or config is not None:
        raise InputError(f"{source}: --split and --config are for a hub data set or its folder.")
    return read_records(responses_file(path), wanted)


def _is_hub_id(source: str) -> bool:
    """A mistyped path is not sent to the hub."""
    path = Path(source)
    is_local = path.suffix.lower() in _FILE_SUFFIXES or path.parent.is_dir()
    return bool(_HUB_ID.fullmatch(source)) and not is_local


def _stream(name: str, split: str | None, config: str | None) -> Iterator[Record]:
    datasets = datasets_library()
    try:
        splits = datasets.load_dataset(name, config, streaming=True)
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise InputError(
                f"{name} has no split {split!r}. Give --split one of: {', '.join(splits)}."
            )
        for number, row in enumerate(splits[split], 1):
            yield Record(json_like(row), Path(f"{name}[{split}]"), number)
    except InputError:
        raise
    except Exception as error:  # the library raises those of its readers and HTTP client too
        raise InputError(f"cannot read the data set {name}: {error}") from error


# Running totals over a group of training examples, and the verdicts that follow from them.

_AROUND_A_MARK = 30
_PROMPT_CHARS = 200

# A heap of (how many more marks this side has, the record's number negated, the record). The number
# breaks ties in favour of the earlier record.
_TopRecords = list[tuple[int, int, Contributor]]


class AuditTotals:
    """A record counts only if every side has text, so that all figures rest on the same records."""

    def __init__(
        self, sides: Sequence[str], markers: Sequence[Marker], unit: Unit, top: int
    ) -> None:
        self.markers, self.unit, self._top = markers, unit, top
        self.records = self.empty = self.no_prose = self.identical = 0
        self.scores = {side: Score(side, markers, [unit]) for side in sides}
        self.differences = {marker.name: Differences() for marker in markers}
        self._top_records: dict[tuple[str, str], _TopRecords] = {
            (marker.name, side): [] for marker in markers for side in sides
        }

    @property
    def counted(self) -> int:
        return self.records - self.empty - self.no_prose

    def add(self, where: str, prompt: Callable[[], str], answers: Mapping[str, Document]) -> None:
        self.records += 1
        if not all(answer.text.strip() for answer in answers.values()):
            self.empty += 1
            return
        sizes = [answer.size(self.unit) for answer in answers.values()]
        if not all(sizes):
            self.no_prose += 1
            return
        self.identical += len({answer.text for answer in answers.values()}) < len(answers)
        for side, answer in answers.items():
            self.scores[side].add(answer)
        for marker in self.markers:
            counts = [answer.count(marker) for answer in answers.values()]
            if not any(counts):
                continue
            if len(counts) == 2:
                difference = PER * counts[0] / sizes[0] - PER * counts[1] / sizes[1]
                self.differences[marker.name].add(difference)
            self._rank(marker, dict(zip(answers, counts, strict=True)), where, prompt, answers)

    def usage(self, marker: Marker, side: str) -> MarkerUsage:
        score = self.scores[side]
        rates = score.mean_rate(marker, self.unit), score.rate(marker, self.unit)
        return MarkerUsage(score.count(marker), score.share(marker), *rates)

    def top_records(self, marker: Marker, side: str) -> list[Contributor]:
        """The records in which this side has the most marks beyond the other's."""
        return [entry[2] for entry in sorted(self._top_records[marker.name, side], reverse=True)]

    def _rank(
        self,
        marker: Marker,
        counts: dict[str, int],
        where: str,
        prompt: Callable[[], str],
        answers: Mapping[str, Document],
    ) -> None:
        side = max(counts, key=counts.__getitem__)
        lead = 2 * counts[side] - sum(counts.values())
        top_records = self._top_records[marker.name, side]
        full = len(top_records) == self._top
        if not (lead and self._top) or (full and lead <= top_records[0][0]):
            return
        start, _ = answers[side].spans(marker)[0]
        excerpt = answers[side].text[max(start - _AROUND_A_MARK, 0) : start + _AROUND_A_MARK]
        entry = lead, -self.records, Contributor(where, prompt()[:_PROMPT_CHARS], counts, excerpt)
        if full:
            heapq.heapreplace(top_records, entry)
        else:
            heapq.heappush(top_records, entry)


def summarise(groups: Mapping[str, AuditTotals]) -> list[AuditGroup]:
    """Holm's correction covers every marker and group in which some pair differs."""
    tested = {
        (name, marker): differences.wilcoxon()[0]
        for name, totals in groups.items()
        for marker, differences in totals.differences.items()
        if differences.positive or differences.negative
    }
    corrected = dict(zip(tested, holm(list(tested.values())), strict=True))
    return [
        AuditGroup(
            name=name,
            records=totals.records,
            counted=totals.counted,
            empty=totals.empty,
            no_prose=totals.no_prose,
            identical=totals.identical,
            garbled=sum(score.garbled for score in totals.scores.values()),
            mean_size={
                side: score.sizes[totals.unit] / totals.counted if totals.counted else None
                for side, score in totals.scores.items()
            },
            findings=[
                _finding(totals, m, corrected.get((name, m.name), 1)) for m in totals.markers
            ],
        )
        for name, totals in groups.items()
    ]


def _finding(totals: AuditTotals, marker: Marker, corrected_p: float) -> MarkerFinding:
    sides = {side: totals.usage(marker, side) for side in totals.scores}
    seen = any(usage.count for usage in sides.values())
    test = _test(totals, marker, corrected_p, seen) if len(sides) == 2 else None
    higher_side = max(sides, key=lambda side: sides[side].rate or 0)
    return MarkerFinding(marker.name, sides, test, totals.top_records(marker, higher_side))


def _test(totals: AuditTotals, marker: Marker, corrected_p: float, seen: bool) -> PairedTest:
    if not totals.counted:
        return PairedTest(None, 0, 0, None, None, None, "no_evidence")
    differences = totals.differences[marker.name]
    mean = differences.mean(totals.counted, ERROR_RATE)
    p, effect = differences.wilcoxon()
    return PairedTest(
        difference=mean,
        higher_in_chosen=differences.positive,
        higher_in_rejected=differences.negative,
        wilcoxon_p=p,
        rank_biserial=effect,
        corrected_p=float(corrected_p),
        verdict=_verdict(mean, effect, corrected_p) if seen else "not_seen",
    )


def _verdict(mean: Estimate, effect: float, corrected_p: float) -> Verdict:
    """A verdict needs the mean rates to agree with the rank test.

    Even at equal rates, the longer answer more often holds a rare mark, and so wins on ranks.
    """
    if corrected_p > ERROR_RATE:
        return "unclear"
    if effect > 0 and mean.low > 0:
        return "chosen"
    return "rejected" if effect < 0 and mean.high < 0 else "ranks_only"


# The audit itself.

MAX_GROUPS = 100

_Example = tuple[StoredResponse, dict[str, list[StoredResponse]]]
"""A response that has the example's record and prompt, and the replies on each side."""


@dataclass(frozen=True)
class AuditOptions:
    markers: Sequence[Marker]
    counting: Counting = "prose"
    per: Unit = "words"
    fields: dict[str, str] = field(default_factory=dict)
    """The field of each side, where the user names them."""
    prompt_field: str | None = None
    by: str | None = None
    where: Where = ()
    limit: int | None = None
    top: int = 3


def named_fields(
    chosen: str | None, rejected: str | None, text_field: str | None
) -> dict[str, str]:
    if text_field and (chosen or rejected):
        raise InputError("--text-field is for SFT data, and --chosen and --rejected for pairs.")
    if chosen or rejected:
        return {"chosen": chosen or "chosen", "rejected": rejected or "rejected"}
    return {"response": text_field} if text_field else {}


def audit_records(name: str, records: Iterable[Record], options: AuditOptions) -> Audit:
    text_field = options.fields.get("response")
    if "chosen" not in options.fields:
        records = join_turns(records, text_field, options.where, options.by, whole=True)
    head, records = peek(islice(selected(records, options.where, name, "responses"), options.limit))
    pair = {} if text_field else options.fields or _pair(head)
    examples = _pairs(head, records, pair, options) if pair else _sft(records, options)
    grouper = Grouper(options.by, MAX_GROUPS) if options.by else None
    groups: dict[str, AuditTotals] = {}
    read_from: dict[str, dict[str, None]] = defaultdict(dict)
    for example, sides in examples:
        record = example.record
        label = grouper.name(record) if grouper else name
        if label not in groups:
            groups[label] = AuditTotals(list(sides), options.markers, options.per, options.top)
        answers = {}
        for side, replies in sides.items():
            text = "\n\n".join(reply.answer for reply in replies if reply.answer)
            answers[side] = Document(text, options.counting)
            read_from[side] |= {reply.read_from: None for reply in replies if reply.read_from}
        groups[label].add(record.where, partial(_prompt, example), answers)
    if grouper and list(groups) == [NO_VALUE]:
        raise InputError(f"{name}: no record has a value for --by {options.by}.")
    return Audit(
        kind="preference" if pair else "sft",
        read_from={side: ", ".join(fields) for side, fields in read_from.items()},
        counting=options.counting,
        per=options.per,
        alpha=ERROR_RATE,
        groups=summarise(groups),
    )


def _sft(records: Iterable[Record], options: AuditOptions) -> Iterator[_Example]:
    """SFT trains on every reply of a conversation."""
    text_field = options.fields.get("response")
    try:
        for _, replies in replies_by_record(records, text_field, options.prompt_field, whole=True):
            if replies:  # There are none if another row already gave this conversation.
                yield replies[-1], {"response": replies}
    except UnclearFieldError as error:
        raise InputError(f"{error} For pairs, name --chosen and --rejected.") from None


def _pairs(
    head: list[Record], records: Iterable[Record], fields: dict[str, str], options: AuditOptions
) -> Iterator[_Example]:
    """Only the last reply of each side is read, since that is the one that was rated."""
    shapes = {side: find_shape(head, name, None) for side, name in fields.items()}
    if options.prompt_field:
        read_stored_prompt(head[0], shapes["chosen"], options.prompt_field)
    for record in records:
        sides = {}
        for side, shape in shapes.items():
            _require_text(record, shape)
            sides[side] = read_replies(record, shape, last_only=True)
        chosen, rejected = sides["chosen"], sides["rejected"]
        example = StoredResponse(
            "", "", record, shape=shapes["chosen"], prompt_field=options.prompt_field
        )
        if not _prompt(example):
            sides["chosen"] = without_shared_prompt(chosen, rejected)
            sides["rejected"] = without_shared_prompt(rejected, chosen)
        yield replace(example, place=chosen[-1].place if chosen else None), sides


def _pair(head: list[Record]) -> dict[str, str]:
    record = next((r for r in head if any(r.has(name) for name, _ in PAIRS)), head[0])
    for chosen, rejected in PAIRS:
        if record.has(chosen) and record.has(rejected):
            return {"chosen": chosen, "rejected": rejected}
    # Half a pair is more likely a mistake than SFT data.
    if half := [name for pair in PAIRS for name in pair if record.has(name)]:
        raise record.error(
            f"there is a field {half[0]!r}, but not the other side of the pair. Name both with "
            "--chosen and --rejected, or audit one side with --text-field."
        )
    return {}


def _require_text(record: Record, shape: Shape) -> None:
    if isinstance(value := record.get(shape.reply or ""), int):
        raise record.error(f"the field {shape.reply!r} holds a label, {value}, and not an answer.")


def _prompt(response: StoredResponse) -> str:
    """An unclear prompt is left blank, because only the answers are counted."""
    try:
        return response.prompt or ""
    except InputError:
        return ""
