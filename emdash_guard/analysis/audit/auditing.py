"""Auditing preference or SFT data in one pass."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from emdash_guard.analysis.audit.result import Audit
from emdash_guard.analysis.audit.totals import AuditTotals, summarise
from emdash_guard.errors import InputError
from emdash_guard.files.asked import read_asked
from emdash_guard.files.logs import exchanges
from emdash_guard.files.record import Record, peek
from emdash_guard.files.replies import read_replies
from emdash_guard.files.selecting import NO_VALUE, Grouper, Where, selected
from emdash_guard.files.shapes import PAIRS, Shape, find_shape
from emdash_guard.markers.document import Counting, Document, Unit
from emdash_guard.markers.marker import Marker
from emdash_guard.stats.verdicts import ERROR_RATE

MAX_GROUPS = 100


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
    records = records if options.fields else exchanges(records, whole=True)
    head, records = peek(islice(selected(records, options.where, name, "responses"), options.limit))
    shapes = _shapes(head, options)
    first = next(iter(shapes.values()))
    if options.prompt_field:
        read_asked(head[0], first, options.prompt_field)
    grouper = Grouper(options.by, MAX_GROUPS) if options.by else None
    groups: dict[str, AuditTotals] = {}
    read_from: dict[str, dict[str, None]] = defaultdict(dict)
    for record in records:
        label = grouper.name(record) if grouper else name
        if label not in groups:
            groups[label] = AuditTotals(list(shapes), options.markers, options.per, options.top)
        answers = {}
        for side, shape in shapes.items():
            _require_text(record, shape)
            # SFT trains on every reply, and a preference is about the last.
            replies = list(
                read_replies(record, shape, transcripts=True, every_turn=len(shapes) == 1)
            )
            answers[side] = Document("\n\n".join(r.answer for r in replies), options.counting)
            read_from[side] |= {reply.read_from: None for reply in replies if reply.read_from}
        groups[label].add(
            record.where, partial(_prompt, record, first, options.prompt_field), answers
        )
    if grouper and list(groups) == [NO_VALUE]:
        raise InputError(f"{name}: no record has a value for --by {options.by}.")
    return Audit(
        kind="preference" if "chosen" in shapes else "sft",
        read_from={side: ", ".join(fields) for side, fields in read_from.items()},
        counting=options.counting,
        per=options.per,
        alpha=ERROR_RATE,
        groups=summarise(groups),
    )


def _shapes(head: list[Record], options: AuditOptions) -> dict[str, Shape]:
    if fields := options.fields or _pair(head[0]):
        return {side: find_shape(head, name, None) for side, name in fields.items()}
    try:
        return {"response": find_shape(head, None, options.prompt_field)}
    except InputError as error:
        raise InputError(f"{error} For pairs, name --chosen and --rejected.") from None


def _pair(record: Record) -> dict[str, str]:
    for chosen, rejected in PAIRS:
        if record.has(chosen) and record.has(rejected):
            return {"chosen": chosen, "rejected": rejected}
    # Half a pair is more likely a slip than SFT data.
    if half := [name for pair in PAIRS for name in pair if record.has(name)]:
        raise record.error(
            f"there is a field {half[0]!r}, but not the other side of the pair. Name both with "
            "--chosen and --rejected, or audit one side with --text-field."
        )
    return {}


def _require_text(record: Record, shape: Shape) -> None:
    if isinstance(value := record.get(shape.reply or ""), int):
        raise record.error(f"the field {shape.reply!r} holds a label, {value}, and not an answer.")


def _prompt(record: Record, shape: Shape, prompt_field: str | None) -> str:
    """It is only shown beside a finding, so an unclear one is left blank."""
    try:
        return read_asked(record, shape, prompt_field).text or ""
    except InputError:
        return ""
