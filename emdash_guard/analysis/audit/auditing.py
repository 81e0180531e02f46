"""Auditing preference or SFT data in one pass."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from emdash_guard.analysis.audit.fields import find_fields
from emdash_guard.analysis.audit.findings import summarise
from emdash_guard.analysis.audit.result import Audit
from emdash_guard.analysis.audit.totals import Totals
from emdash_guard.analysis.audit.turns import read_answer
from emdash_guard.errors import InputError
from emdash_guard.files.groups import NO_VALUE
from emdash_guard.files.record import Record
from emdash_guard.files.responses import Selection, Where, field_label, label_key
from emdash_guard.markers.definition import Marker
from emdash_guard.markers.document import Counting, Document, Unit
from emdash_guard.stats.verdicts import ERROR_RATE

MAX_GROUPS = 100


@dataclass(frozen=True)
class AuditOptions:
    markers: Sequence[Marker]
    counting: Counting = "prose"
    per: Unit = "words"
    fields: dict[str, str] | None = None
    """The field of each side. None finds them in the first record."""
    by: str | None = None
    where: Where = ()
    limit: int | None = None
    top: int = 3


def audit_records(name: str, records: Iterable[Record], options: AuditOptions) -> Audit:
    fields = options.fields
    groups: dict[str, Totals] = {}
    spellings: dict[str, str] = {}
    for record in islice(_selected(name, records, options.where), options.limit):
        fields = fields or find_fields(record)
        label = name if options.by is None else _label(record, options.by, spellings)
        if label not in groups:
            groups[label] = Totals(list(fields), options.markers, options.per, options.top)
        read = {s: read_answer(record, f, every_turn=len(fields) == 1) for s, f in fields.items()}
        answers = {side: Document(text, options.counting) for side, (_, text) in read.items()}
        groups[label].add(record.where, next(iter(read.values()))[0], answers)
    if options.by is not None and list(groups) == [NO_VALUE]:
        raise InputError(f"{name}: no record has a value for --by {options.by}.")
    return Audit(
        kind="preference" if "chosen" in (fields or ()) else "sft",
        counting=options.counting,
        per=options.per,
        alpha=ERROR_RATE,
        groups=summarise(groups),
    )


def _selected(name: str, records: Iterable[Record], where: Where) -> Iterator[Record]:
    selection, found = Selection(where), False
    for record in filter(selection.admits, records):
        found = True
        yield record
    if not found:
        raise InputError(f"{name}: {selection.explain_no_match()}")


def _label(record: Record, by: str, spellings: dict[str, str]) -> str:
    value = record.get(by)
    label = NO_VALUE if value is None else field_label(value) or NO_VALUE
    label = spellings.setdefault(label_key(label), label)
    if len(spellings) > MAX_GROUPS:
        raise record.error(f"--by {by} makes over {MAX_GROUPS} groups. Use a coarser field.")
    return label
