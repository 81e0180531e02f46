"""Auditing preference or SFT data in one pass."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from emdash_guard.analysis.audit.result import Audit
from emdash_guard.analysis.audit.totals import AuditTotals, summarise
from emdash_guard.errors import InputError
from emdash_guard.files.asked import read_asked
from emdash_guard.files.logs import exchanges
from emdash_guard.files.record import Record, peek
from emdash_guard.files.replies import StoredReply, read_replies, without_shared_prompt
from emdash_guard.files.reply_field import UnsureFieldError, find_shape
from emdash_guard.files.responses import StoredResponse, replies_by_record
from emdash_guard.files.selecting import NO_VALUE, Grouper, Where, selected
from emdash_guard.files.shapes import PAIRS, Shape
from emdash_guard.markers.document import Counting, Document, Unit
from emdash_guard.markers.marker import Marker
from emdash_guard.stats.verdicts import ERROR_RATE

MAX_GROUPS = 100

_Example = tuple[Record, Shape, dict[str, list[StoredReply]]]
"""A record, and the replies on each of its sides."""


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
        records = exchanges(records, text_field, options.where, options.by, whole=True)
    head, records = peek(islice(selected(records, options.where, name, "responses"), options.limit))
    pair = {} if text_field else options.fields or _pair(head)
    examples = _pairs(head, records, pair, options) if pair else _sft(records, options)
    grouper = Grouper(options.by, MAX_GROUPS) if options.by else None
    groups: dict[str, AuditTotals] = {}
    read_from: dict[str, dict[str, None]] = defaultdict(dict)
    for record, shape, sides in examples:
        label = grouper.name(record) if grouper else name
        if label not in groups:
            groups[label] = AuditTotals(list(sides), options.markers, options.per, options.top)
        answers = {}
        for side, replies in sides.items():
            text = "\n\n".join(reply.answer for reply in replies if reply.answer)
            answers[side] = Document(text, options.counting)
            read_from[side] |= {reply.read_from: None for reply in replies if reply.read_from}
        last = next(iter(sides.values()))[-1:]
        prompt = partial(_prompt, record, shape, options.prompt_field, last)
        groups[label].add(record.where, prompt, answers)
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
        for record, shape, replies in replies_by_record(
            records, text_field, options.prompt_field, whole=True
        ):
            if replies:  # It has none if another row holds the whole of its conversation.
                yield record, shape, {"response": replies}
    except UnsureFieldError as error:
        raise InputError(f"{error} For pairs, name --chosen and --rejected.") from None


def _pairs(
    head: list[Record], records: Iterable[Record], fields: dict[str, str], options: AuditOptions
) -> Iterator[_Example]:
    """A preference is about the last reply."""
    shapes = {side: find_shape(head, name, None) for side, name in fields.items()}
    if options.prompt_field:
        read_asked(head[0], shapes["chosen"], options.prompt_field)
    for record in records:
        sides = {}
        for side, shape in shapes.items():
            _require_text(record, shape)
            sides[side] = read_replies(record, shape, last_only=True)
        chosen, rejected = sides["chosen"], sides["rejected"]
        if not _prompt(record, shapes["chosen"], options.prompt_field, []):
            sides["chosen"] = without_shared_prompt(chosen, rejected)
            sides["rejected"] = without_shared_prompt(rejected, chosen)
        yield record, shapes["chosen"], sides


def _pair(head: list[Record]) -> dict[str, str]:
    record = next((r for r in head if any(r.has(name) for name, _ in PAIRS)), head[0])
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


def _prompt(
    record: Record, shape: Shape, prompt_field: str | None, replies: list[StoredReply]
) -> str:
    """An unclear one is left blank, as it is not what is counted."""
    place = replies[-1].place if replies else None
    response = StoredResponse("", "", record, shape=shape, prompt_field=prompt_field, place=place)
    try:
        return response.prompt or ""
    except InputError:
        return ""
