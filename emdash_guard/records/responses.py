"""Reading responses that a model has already written."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.files import read_text, suffix_of
from emdash_guard.records.conversations import Turn, UnreadableError, read_turns
from emdash_guard.records.fields import PAIRS, Shape, holds_a_dialogue, reply_fields
from emdash_guard.records.formats import (
    RECORD_SUFFIXES,
    holds_records,
    read_records,
    shards,
    unknown_format,
)
from emdash_guard.records.logs import (
    NOT_A_CHAT,
    conversation_id,
    join_turns,
    remembering_repeats,
)
from emdash_guard.records.prompt_fields import read_stored_prompt
from emdash_guard.records.record import LOOKAHEAD, MISSING, Record
from emdash_guard.records.replies import (
    LogRecord,
    StoredResponse,
    TurnPosition,
    conversation_replies,
    how_it_ended,
    read_replies,
    reply_in,
    without_shared_prompt,
)
from emdash_guard.records.reply_field import NoReplyFieldError, fallback_shape, find_shape
from emdash_guard.records.selecting import Grouper, Where, selected, value_of

RUN_FILE = "run.json"
RESPONSES_FILE = "responses.jsonl"
MARKERS_FILE = "run.markers.yaml"
MAX_GROUPS = 10_000
_OTHER_SIDE = dict(PAIRS) | {rejected: chosen for chosen, rejected in PAIRS}
_PLAIN_SUFFIXES = (".txt", ".text", ".md", ".markdown", "")


def read_responses(
    path: Path | str,
    text_field: str | None = None,
    where: Where = (),
    prompt_field: str | None = None,
    by: str | None = None,
    *,
    with_skipped: bool = False,
    with_repeats: bool = False,
) -> Iterator[StoredResponse]:
    """Yield the responses in a file or a run folder, one at a time. Finding none is an error.

    `by` is the field by which the caller will group them. `with_skipped` also yields the rows
    that were never meant to hold a reply, and `with_repeats` the replies that an earlier row held.
    """
    path = responses_file(Path(path))
    is_plain = not holds_records(path, reply_fields(text_field))
    records = read_rows(path, text_field)
    records = selected(join_turns(records, text_field, where, by), where, path, "responses")
    found, skipped = False, None
    for record, replies in replies_by_record(
        records, text_field, prompt_field, with_repeats=with_repeats
    ):
        for reply in replies:
            found = found or not reply.skipped
            skipped = skipped or f"Line {record.line} was left out, as {reply.skipped}"
            if with_skipped or not reply.skipped:
                yield replace(reply, read_from="") if is_plain else reply
    if not found:
        raise InputError(f"{path}: there are no responses in this file. {skipped}.")


def read_rows(path: Path, text_field: str | None, *, verbatim: bool = False) -> Iterator[Record]:
    """The numbered rows of a file of responses. `verbatim` is as for `read_records`."""
    if holds_records(path, wanted := reply_fields(text_field)):
        records = read_records(path, wanted, verbatim=verbatim)
    elif suffix_of(path) in _PLAIN_SUFFIXES:
        records = iter([Record({"text": read_text(path)}, path, 1)])
    else:
        raise unknown_format(path, (*RECORD_SUFFIXES, ".txt", ".md"))
    for _, of_one_file in groupby(records, lambda record: record.path):
        for number, record in enumerate(of_one_file, 1):
            yield Record(record.fields, record.path, record.line, number=number)


def replies_by_record(
    records: Iterable[Record],
    text_field: str | None,
    prompt_field: str | None,
    *,
    whole: bool = False,
    with_repeats: bool = False,
) -> Iterator[tuple[Record, list[StoredResponse]]]:
    """Each record with the replies that no earlier one had. Give `whole` as to `join_turns`."""
    records, shape, refusal = iter(records), Shape(), None
    with remembering_repeats() as repeats:
        # A log may open with any number of rows that hold no reply.
        while batch := list(islice(records, 1 if shape.reply else LOOKAHEAD)):
            rows = [] if shape.reply else [r for r in batch if not isinstance(r, LogRecord)]
            try:
                shape = find_shape(rows, text_field, prompt_field) if rows else shape
            except NoReplyFieldError as error:
                refusal = refusal or error
            if prompt_field and rows and not any(_has_prompt(r, prompt_field) for r in rows):
                read_stored_prompt(rows[0], shape, prompt_field)
            for record in batch:
                if isinstance(record, LogRecord):
                    yield record, _log_replies(record, whole)
                    continue
                own_shape, replies = _row_replies(record, shape, prompt_field)
                for reply in replies:
                    reply.shape, reply.prompt_field = own_shape, prompt_field
                if any(reply.place and reply.place.includes_prompt for reply in replies):
                    name = conversation_id(record)
                    new = repeats.new(replies, name and str(record.get(name)))
                    kept = set(map(id, new))
                    for reply in replies:
                        reply.is_repeat = id(reply) not in kept
                    replies = replies if with_repeats else new
                yield record, replies
    if refusal and not shape.reply:
        raise refusal


def responses_file(path: Path) -> Path:
    """The responses file of a run, given its folder or its run.json. Other paths are unchanged."""
    if path.name == RUN_FILE and (path.parent / RESPONSES_FILE).is_file():
        path = path.parent
    if not path.is_dir():
        return path
    stored, is_run = path / RESPONSES_FILE, (path / RUN_FILE).is_file()
    if is_run and not stored.is_file():
        raise InputError(f"{path}: this run's folder has no {RESPONSES_FILE}.")
    return stored if is_run or (stored.is_file() and shards(path) == [stored]) else path


def run_markers(source: Path) -> list[Path]:
    """The markers file of the run that a source names, if it is a run and has one."""
    folder = source.parent if source.name in (RUN_FILE, RESPONSES_FILE) else source
    return [folder / MARKERS_FILE] if (folder / MARKERS_FILE).is_file() else []


def grouped_responses(
    paths: Sequence[Path],
    text_field: str | None = None,
    where: Where = (),
    by: str | None = None,
    prompt_field: str | None = None,
    *,
    with_skipped: bool = False,
    with_repeats: bool = False,
) -> Iterator[tuple[str, StoredResponse]]:
    """Each response with its group's name: its value of the field `by`, or else its file's name."""
    times_given = Counter(path.resolve() for path in paths)
    names = Counter(path.name for path in paths)
    grouper = Grouper(by or "", MAX_GROUPS)
    for path in paths:
        if times_given[path.resolve()] > 1:
            raise InputError(f"{path}: this file is given twice.")
        responses = read_responses(
            path,
            text_field,
            where,
            prompt_field,
            by,
            with_skipped=with_skipped,
            with_repeats=with_repeats,
        )
        if by is None:
            name = path.name if path.name and names[path.name] == 1 else str(path)
            yield from ((name, response) for response in responses)
            continue
        found, first = False, None
        for response in responses:
            first = first or response.record
            found = found or value_of(response.record, by) is not MISSING
            yield grouper.name(response.record), response
        if first and not found:
            problem = f"no record has the field {by!r} of --by. {first.suggest(by)}"
            raise InputError(f"{first.path}: {problem}")


def _has_prompt(record: Record, names: str) -> bool:
    return record.has(names) or all(record.has(name.strip()) for name in names.split(","))


def _log_replies(record: LogRecord, whole: bool) -> list[StoredResponse]:
    if not (place := record.place):
        return [StoredResponse.blank(record, skipped=record.skipped)]
    turn, following = place.turns[place.at], place.turns[place.at + 1 : place.at + 2]
    if whole or turn.role != "assistant":
        replies = conversation_replies(record, place.field, place.turns, [record.fields])
    else:
        replies = [replace(reply_in(record, turn, [record.fields]), place=place)]
        is_unfinished = following and following[0].role == "assistant"
        if is_unfinished and not (replies[0].answer or replies[0].fault or replies[0].skipped):
            return [
                StoredResponse.blank(record, skipped="it holds no text, and the reply follows it")
            ]
    source = f"every reply in {place.field}"
    return [r if r.fault or r.skipped else replace(r, read_from=source) for r in replies]


def _row_replies(
    record: Record, shape: Shape, prompt_field: str | None
) -> tuple[Shape, list[StoredResponse]]:
    replies = read_replies(record, shape) if shape.reply else []
    is_empty = not any(r.answer or r.reasoning or r.fault or r.skipped for r in replies)
    if is_empty and (own := fallback_shape(record, shape, prompt_field)):
        shape, replies = own, read_replies(record, own)
    if not replies:
        return shape, [_without_a_reply(record, shape, prompt_field)]
    if (other := _OTHER_SIDE.get(shape.reply or "")) and record.has(other):
        with suppress(InputError):
            if not read_stored_prompt(record, shape, prompt_field).text:
                other_side = read_replies(record, replace(shape, reply=other))
                replies = without_shared_prompt(replies, other_side)
    if shape.transcript:
        replies = _with_earlier(record, shape, replies)
    # Examples that the prompt gave are not the model's replies, though a transcript repeats them.
    if (place := replies[0].place) and len(replies) > 1 and place.includes_prompt:
        given = _examples(record, place)
        replies = [reply for reply in replies if not reply.place or reply.place.at >= given]
    return shape, replies


def _without_a_reply(record: Record, shape: Shape, prompt_field: str | None) -> StoredResponse:
    """A row with a prompt and no reply counts as failed. A row with neither is skipped."""
    fault = how_it_ended([record.fields], absent=True)[1]
    with suppress(InputError):
        asked = read_stored_prompt(record, shape, prompt_field)
        if asked.text and asked.fields != ["text"]:
            fault = fault or f"it has a prompt, but no field {shape.reply or 'with a reply'!r}"
    return StoredResponse.blank(record, fault=fault, skipped=None if fault else NOT_A_CHAT)


def _with_earlier(
    record: Record, shape: Shape, replies: list[StoredResponse]
) -> list[StoredResponse]:
    """The replies before this one, from a transcript that ends in it."""
    told = read_replies(record, replace(shape, reply=shape.transcript, echoes=False))
    place = told[-1].place if told else None
    if not place or place.at != len(place.turns) - 1:
        return replies
    return [*told[:-1], *(replace(reply, place=place) for reply in replies)]


def _examples(record: Record, place: TurnPosition) -> int:
    """How many of a conversation's first turns another field gives as the prompt."""
    for name in ("prompt", "input", "inputs", "messages"):
        if name == place.field or (holds_a_dialogue(name) and holds_a_dialogue(place.field)):
            continue
        with suppress(UnreadableError):
            given = _dialogue_texts(read_turns(record.get(name)) or [])
            if given and given == _dialogue_texts(place.turns)[: len(given)]:
                spoken = [at for at, turn in enumerate(place.turns) if turn.role != "system"]
                return min(spoken[len(given) - 1] + 1, len(place.turns) - 1)
    return 0


def _dialogue_texts(turns: list[Turn]) -> list[str]:
    return [turn.text for turn in turns if turn.role != "system"]
