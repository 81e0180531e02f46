"""Prompts, and the files that hold them."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    StrictStr,
    TypeAdapter,
    ValidationError,
    model_validator,
    with_config,
)
from pydantic_core import CoreSchema

from emdash_guard.errors import InputError
from emdash_guard.files.problems import list_problems
from emdash_guard.files.records import RECORD_SUFFIXES, Record, read_records, unknown_format
from emdash_guard.files.text_file import read_lines
from emdash_guard.files.yaml_file import load_yaml
from emdash_guard.files.yaml_hints import QUOTE_IT

PROMPT_FIELDS = ("prompt", "question", "instruction", "input")
_YAML_SUFFIXES = (".yaml", ".yml")
_LINE_SUFFIXES = (".txt", ".text", ".md", "")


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

    role: Literal["system", "user", "assistant"]
    content: _Text

    def as_data(self) -> dict[str, Any]:
        """The turn as OpenAI's chat API takes it. Cache keys are made of this."""
        return {"role": self.role, "content": self.content}

    def for_template(self) -> dict[str, Any]:
        """The turn as a chat template takes it."""
        return self.as_data()


def with_last_user_turn(messages: tuple[Message, ...], text: str) -> tuple[Message, ...]:
    """The conversation with that turn reworded. Tool turns may follow it."""
    at = max(at for at, message in enumerate(messages) if message.role == "user")
    return (*messages[:at], Message("user", text), *messages[at + 1 :])


class Prompt(BaseModel):
    """What a model is asked: a bare string, or a mapping with `prompt` or `messages`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    prompt: _Text | None = Field(default=None, description="The user's message.")
    messages: tuple[Message, ...] | None = Field(
        default=None, description="A conversation that ends in a user turn."
    )
    tags: _Tags = Field(default=(), description="Labels by which a test selects prompts.")
    category: _Label | None = Field(
        default=None, description="The prompt's group. It is also a label."
    )
    pair: _Label | None = Field(
        default=None, description="A name shared by the prompts of a matched pair."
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
        if not self.turns or self.turns[-1].role != "user":
            raise ValueError("'messages' must end in a user turn, for the model to answer.")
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
        return self.turns[-1].content

    @property
    def labels(self) -> frozenset[str]:
        """The tags and the category, casefolded."""
        return frozenset(label.casefold() for label in (*self.tags, self.category) if label)


def read_prompts(path: Path | str) -> list[Prompt]:
    """The prompts in a YAML list, a JSON, JSONL, CSV or TSV file, or a file with one a line."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix in _YAML_SUFFIXES:
        prompts = load_yaml(path).validate(list[Prompt])
    elif suffix in RECORD_SUFFIXES:
        records = read_records(path, (*PROMPT_FIELDS, "messages", "text"))
        prompts = [_from_record(record) for record in records]
    elif suffix in _LINE_SUFFIXES:
        prompts = [Prompt(prompt=line.strip()) for line in read_lines(path) if line.strip()]
    else:
        raise unknown_format(path, (*_YAML_SUFFIXES, *RECORD_SUFFIXES, ".txt"))
    if not prompts:
        raise InputError(f"{path}: there are no prompts in this file.")
    return prompts


def _from_record(record: Record) -> Prompt:
    """Data files often have columns of their own, such as an id. Those are ignored."""
    names = [name for name in ("prompt", "messages", *PROMPT_FIELDS, "text") if record.has(name)]
    if not names:
        raise record.error(f"no field 'prompt' or 'messages' among {list(record.fields)[:30]}.")
    asked = record.get(names[0]) or record.get("messages") or ""
    if names[0] == "instruction" and (material := record.get("input")):
        asked = f"{asked}\n\n{material}"
    data = {"messages" if isinstance(asked, list) else "prompt": asked}
    for name in ("tags", "category", "pair"):
        if (value := record.get(name)) is not None and str(value).strip():
            data[name] = value
    try:
        return Prompt.model_validate(data)
    except ValidationError as failure:
        problems = list_problems(TypeAdapter(Prompt), failure)
        raise record.error(" ".join(message for _, message in problems)) from None
