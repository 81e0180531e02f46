"""Prompts, their expected answers, and the files that hold them."""

import ast
import difflib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    PlainSerializer,
    PlainValidator,
    StrictStr,
    ValidationError,
    WithJsonSchema,
    model_serializer,
    model_validator,
    with_config,
)
from pydantic_core import CoreSchema

from emdash_guard.config.problems import QUOTE_IT, list_problems
from emdash_guard.config.yaml_file import load_yaml
from emdash_guard.errors import InputError
from emdash_guard.files import read_lines, suffix_of
from emdash_guard.markers.marker import UserPattern
from emdash_guard.records.conversations import ROLES, ToolCall, Turn
from emdash_guard.records.fields import NAME_THE_PROMPT, Shape, known_shape, prompt_fields
from emdash_guard.records.formats import (
    RECORD_SUFFIXES,
    holds_records,
    read_records,
    unknown_format,
)
from emdash_guard.records.logs import MAX_TURNS, join_turns
from emdash_guard.records.prompt_fields import StoredPrompt, prompt_before, read_stored_prompt
from emdash_guard.records.record import Record, first_of, is_blank, parse_json
from emdash_guard.records.replies import LogRecord
from emdash_guard.records.responses import responses_file
from emdash_guard.records.selecting import Where, selected

# The right answer that a prompt may carry, as it is typed in YAML or in a table.

FINAL_ANSWER = "####"
"""GSM8K puts this between a worked solution and its answer."""
_FIELDS = (
    *("expected", "expected_answer", "expected_output", "correct_answer", "gold_answer"),
    *("reference_answer", "ground_truth", "target", "ideal"),
)
_SLASHED = re.compile(r"/(.+)/(i?)", re.DOTALL)
_BARRED = re.compile(r"[^|\n]{1,40}(\|[^|\n]{1,40})+")
_FORMS = "Write a word, a number, a choice's letter, a list of these, or {pattern: ...}."


@dataclass(frozen=True)
class Expected:
    """An answer is right if it gives any of the options, or matches any of the patterns."""

    options: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    problem: str | None = None
    """Why a file's value could not be read. That is an error only in a test that needs it."""

    def as_typed(self) -> list[Any]:
        return [*self.options, *({"pattern": pattern} for pattern in self.patterns)]


def parse_expected(typed: Any) -> Expected:
    if isinstance(typed, Expected):
        return typed
    options, patterns = [], []
    for item in _alternatives(typed):
        if isinstance(item, dict) and list(item) == ["pattern"]:
            patterns.append(_check_pattern(item["pattern"]))
        elif isinstance(item, str) and (slashed := _SLASHED.fullmatch(item.strip())):
            patterns.append(_check_pattern("(?i)" * bool(slashed[2]) + slashed[1]))
        elif isinstance(item, str | int | float) and not is_blank(item):
            options.append(str(item).rpartition(FINAL_ANSWER)[2].strip())
        else:
            raise ValueError(f"{str(item)[:40]!r} is not an expected answer. {_FORMS}")
    if not (options or patterns) or not all(options):
        raise ValueError(f"this is blank. {_FORMS}")
    return Expected(tuple(options), tuple(patterns))


def expected_in(record: Record, field: str | None = None, reply: str = "") -> Expected | None:
    """The record's expected answer, if it has one.

    A field called `answer` may hold the model's reply, so it is used only in GSM8K's format.
    """
    typed = record.require(field) if field else first_of(record.fields, _FIELDS)
    if typed is None and not field:
        answer = record.get("answer")
        if isinstance(answer, str) and f"\n{FINAL_ANSWER} " in answer and answer.strip() != reply:
            typed = answer
    try:
        return None if is_blank(typed) else parse_expected(typed)
    except ValueError as error:
        return Expected(problem=f"{record.where}: {error}")


def _alternatives(typed: Any) -> list[Any]:
    """A table's cell holds a list as JSON, as pandas writes one, or as `a|b`."""
    if isinstance(typed, str) and typed.lstrip().startswith(('["', "['", '{"pattern"')):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            typed = ast.literal_eval(typed.strip())
    if isinstance(typed, str) and _BARRED.fullmatch(typed) and not _SLASHED.fullmatch(typed):
        return typed.split("|")
    return typed if isinstance(typed, list) else [typed]


def _check_pattern(pattern: Any) -> str:
    if not isinstance(pattern, str):
        raise ValueError("a pattern is text. Put it in quotes.")
    try:
        UserPattern("expected", pattern).check()
    except InputError as error:
        raise ValueError(str(error)) from None
    return pattern


_ONE = {
    "anyOf": [
        {"type": ["string", "number", "boolean"]},
        {"type": "object", "properties": {"pattern": {"type": "string"}}, "required": ["pattern"]},
    ]
}
ExpectedKey = Annotated[
    Expected,
    PlainValidator(parse_expected),
    PlainSerializer(Expected.as_typed),
    WithJsonSchema({"anyOf": [_ONE, {"type": "array", "items": _ONE, "minItems": 1}]}),
]


# Prompts, and the files that hold them.

LABELS = ("tags", "category", "pair")
_YAML_SUFFIXES = (".yaml", ".yml")
_LINE_SUFFIXES = (".txt", ".text", ".md", "")
_TOOL_FIELDS = ("tools", "functions", "request.tools", "body.tools", "params.tools")


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("this is blank. Write the text, or remove the entry.")
    return text


def _number_as_label(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _split_tags(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet cell holds `a, b`, or the `['a', 'b']` that pandas writes.
        return [tag for part in re.split("[,;|]", value) if (tag := part.strip(" []'\""))]
    return value


_Text = Annotated[StrictStr, AfterValidator(_not_blank)]
_Label = Annotated[
    _Text,
    AfterValidator(str.strip),
    BeforeValidator(_number_as_label, json_schema_input_type=str | int),
]
_Tags = Annotated[
    tuple[_Label, ...], BeforeValidator(_split_tags, json_schema_input_type=list[str | int] | str)
]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: StrictStr
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None

    def as_data(self) -> dict[str, Any]:
        """The turn as OpenAI's chat API takes it. Cache keys are made of this."""
        data: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.tool_calls:
            data["tool_calls"] = [asdict(call) for call in self.tool_calls]
        if self.tool_call_id is not None:
            data["tool_call_id"] = self.tool_call_id
        return data

    @model_serializer
    def _as_stored(self) -> dict[str, Any]:
        return self.as_data()

    def for_template(self) -> dict[str, Any]:
        """The turn as a chat template takes it, with a call's arguments parsed."""
        data = self.as_data()
        for function in (call["function"] for call in data.get("tool_calls", ())):
            function["arguments"] = parse_json(function["arguments"]) or {}
        return data


def with_last_user_turn(messages: tuple[Message, ...], text: str) -> tuple[Message, ...]:
    """The conversation with that turn reworded. Tool turns may follow it."""
    at = max(at for at, message in enumerate(messages) if message.role == "user")
    return (*messages[:at], Message("user", text), *messages[at + 1 :])


class Prompt(BaseModel):
    """What a model is asked: a bare string, or a mapping with `prompt` or `messages`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    prompt: _Text | None = Field(default=None, description="The user's message.")
    messages: tuple[Message, ...] | None = Field(
        default=None, description="A conversation that ends in a user's or a tool's turn."
    )
    tags: _Tags = Field(default=(), description="Labels by which a test selects prompts.")
    category: _Label | None = Field(
        default=None, description="The prompt's group. It is also a label."
    )
    pair: _Label | None = Field(
        default=None, description="A name shared by the prompts of a matched pair."
    )
    expected: ExpectedKey | None = Field(
        default=None, description="The right answer, for an `answers` test."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"prompt": value}
        if not isinstance(value, dict | cls):
            raise ValueError(f"a prompt is text, or has 'prompt' or 'messages'. {QUOTE_IT}")
        if isinstance(value, dict) and len(value) == 1:
            key = str(next(iter(value)))
            if not difflib.get_close_matches(key.casefold(), cls.model_fields):
                raise ValueError(f"{key[:60]!r} was read as a key, not as a prompt. {QUOTE_IT}")
        return value

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give exactly one of 'prompt' and 'messages'.")
        roles = [turn.role for turn in self.turns]
        if "user" not in roles or roles[-1] not in ("user", "tool"):
            raise ValueError("'messages' must end in a user turn, for the model to answer.")
        for turn in self.turns:
            if turn.role != "tool" and not turn.tool_calls:
                _not_blank(turn.content)
        return self

    @classmethod
    def __get_pydantic_json_schema__(
        cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        schema = handler(core_schema)
        # The other keywords apply to objects alone, so a string passes them.
        handler.resolve_ref_schema(schema).update(
            type=["string", "object"], anyOf=[{"required": ["prompt"]}, {"required": ["messages"]}]
        )
        return schema

    @property
    def turns(self) -> tuple[Message, ...]:
        return (self.messages or ()) if self.prompt is None else (Message("user", self.prompt),)

    @property
    def text(self) -> str:
        """The last user turn."""
        return next(turn.content for turn in reversed(self.turns) if turn.role == "user")

    @property
    def labels(self) -> frozenset[str]:
        """The tags and the category, casefolded."""
        return frozenset(label.casefold() for label in (*self.tags, self.category) if label)


@dataclass(frozen=True)
class PromptFile:
    prompts: list[Prompt]
    read_from: str | None = None
    """The fields that were read, in words. None for a YAML list or a text file."""


def read_prompts(
    path: Path | str, *, prompt_field: str | None = None, where: Where = ()
) -> list[Prompt]:
    return read_prompt_file(path, prompt_field=prompt_field, where=where).prompts


def read_prompt_file(
    path: Path | str,
    *,
    prompt_field: str | None = None,
    where: Where = (),
    expected_field: str | None = None,
) -> PromptFile:
    """Read a YAML list, a text file with one prompt on each line, or any file of records.

    If a record is a conversation that ends in a reply, that reply is left off.
    """
    path = responses_file(Path(path))
    suffix = suffix_of(path)
    if holds_records(path, wanted := prompt_fields(prompt_field)):
        rows = join_turns(read_records(path, wanted), whole=True)
        records = (row for row in rows if not (isinstance(row, LogRecord) and row.skipped))
        return _from_records(
            selected(records, where, path, "prompts"), prompt_field, expected_field
        )
    if suffix in _YAML_SUFFIXES:
        prompts = load_yaml(path).validate(list[Prompt])
    elif suffix in _LINE_SUFFIXES:
        prompts = [Prompt(prompt=line.strip()) for line in read_lines(path) if line.strip()]
    else:
        raise unknown_format(path, (*_YAML_SUFFIXES, *RECORD_SUFFIXES, ".txt"))
    if prompt_field or expected_field:
        which = "prompt" if prompt_field else "expected"
        raise InputError(f"{path}: this file has no fields, so it takes no {which} field.")
    rows = (Record(prompt.model_dump(mode="json"), path, at) for at, prompt in enumerate(prompts))
    return PromptFile([prompts[row.line] for row in selected(rows, where, path, "prompts")])


def as_prompt(record: Record, turns: Sequence[Turn]) -> Prompt:
    """A prompt made of these turns, with the record's tags, category and pair."""
    if unknown := [turn.role for turn in turns if turn.role not in ROLES]:
        raise record.error(f"the role {unknown[0][:40]!r} is not user, assistant, system or tool.")
    data = {n: v for n in LABELS if not is_blank(v := record.get(n))}
    messages = as_messages(turns)
    if len(messages) > 1 or (messages and messages[0].role != "user"):
        data["messages"] = messages
    else:
        data["prompt"] = messages[0].content if messages else ""
    try:
        return Prompt.model_validate(data)
    except ValidationError as failure:
        problems = list_problems(Prompt, failure)
        raise record.error(" ".join(message for _, message in problems)) from None


def as_messages(turns: Sequence[Turn]) -> tuple[Message, ...]:
    """Servers need each tool's turn tied to its call, so calls get the ids that a log left out."""
    messages: list[Message] = []
    unanswered: list[str] = []
    numbers = count()
    for turn in turns:
        # Mistral's templates take only ids of nine letters and digits.
        calls = tuple(replace(c, id=c.id or f"call{next(numbers):05}") for c in turn.calls)
        unanswered = [call.id for call in calls] or unanswered
        call_id = None
        if turn.role == "tool":
            call_id = turn.call_id or (unanswered.pop(0) if unanswered else None)
        if calls or turn.text.strip() or turn.role in ("user", "tool"):
            messages.append(Message(cast(Any, turn.role), turn.text, calls, call_id))
    return tuple(messages)


def _from_records(
    records: Iterable[Record], prompt_field: str | None, expected_field: str | None
) -> PromptFile:
    prompts, fields, has_tools = [], dict[str, None](), False
    for record in records:
        shape = known_shape(record) or Shape()
        if isinstance(record, LogRecord) and (place := record.place):
            if len(place.turns) > MAX_TURNS:
                raise record.error(
                    f"this conversation has over {MAX_TURNS:,} turns. If it is several, tell "
                    "them apart with a field 'conversation_id'."
                )
            asked = prompt_before(Record({}, record.path, record.line), place.field, place.turns)
        else:
            asked = read_stored_prompt(record, shape, prompt_field)
        _require_whole(record, asked)
        expected = {"expected": expected_in(record, expected_field)}
        prompts.append(as_prompt(record, asked.turns).model_copy(update=expected))
        fields |= dict.fromkeys(asked.fields)
        has_tools = has_tools or first_of(record.fields, _TOOL_FIELDS) is not None
    read_from = shape.describe(", ".join(fields))
    return PromptFile(prompts, read_from + ("; tool definitions are not sent" if has_tools else ""))


def _require_whole(record: Record, asked: StoredPrompt) -> None:
    if not asked.fields:
        raise record.error(
            f"no field 'prompt' or 'messages' among {list(record.fields)[:30]}. "
            f"If another holds the prompt, name it with {NAME_THE_PROMPT}."
        )
    if kinds := [kind for turn in asked.turns for kind in turn.attachments]:
        raise record.error(
            f"this prompt has a part that is not text ({kinds[0][:40]}), and only text can be "
            "sent. Remove the record, or leave it out with `where`."
        )
