"""Where a record keeps its reply, its prompt and its model.

Other tools' output is described by the table `SHAPES`. Any other record is read by the names of
its fields.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from emdash_guard.files.conversations import UnreadableError, read_turns
from emdash_guard.files.record import Record, Wanted, field_key, first_of, is_blank, named
from emdash_guard.markers.reasoning import split_reasoning

NAME_THE_REPLY = "--text-field (in pytest, --emdash-text-field)"
NAME_THE_PROMPT = "--prompt-field (in pytest, --emdash-prompt-field; in a suite, prompt_field)"


@dataclass(frozen=True)
class Shape:
    """Fields are dotted paths, in which `*` stands for every item of a list."""

    name: str = ""
    signs: tuple[str, ...] = ()
    """A record with all of these fields has this shape."""
    reply: str | None = None
    """Text, a message, a conversation, or an API's reply. None in a file of prompts."""
    prompt: str | None = None
    """None leaves it to the names of the fields."""
    inside: str | None = None
    """Where the records lie in a JSON file that has other lists too."""
    graded: bool = False
    """Whether the record's `error` may be a failed assertion about a good reply."""

    def describe(self, fields: str) -> str:
        """Where something was read, for the user."""
        return f"{fields} ({self.name})" if self.name else fields


SHAPES = (
    Shape("emdash-guard run", ("response", "messages", "sampling"), "response", "messages"),
    Shape("OpenAI batch", ("custom_id", "response.body"), "response.body"),
    Shape("OpenAI batch input", ("custom_id", "url", "body"), None, "body"),
    Shape("Anthropic batch", ("custom_id", "result.type"), "result.message"),
    Shape("Anthropic batch input", ("custom_id", "params.messages"), None, "params"),
    Shape("inspect-ai", ("input", "messages", "output.choices"), "output", "messages", "samples"),
    Shape("lm-eval", ("resps", "arguments.gen_args_0"), "resps.*.*", "arguments.gen_args_0.arg_0"),
    Shape("lm-eval", ("resps", "arguments.0.0"), "resps.*.*", "arguments.0.0"),
    Shape(
        "promptfoo",
        ("provider", "prompt.raw"),
        "response.output",
        "prompt.raw",
        "results.results",
        graded=True,
    ),
    Shape("MT-Bench", ("choices.0.turns",), "choices.*.turns.*"),
    Shape("MT-Bench questions", ("question_id", "turns"), None, "turns"),
    Shape("chat completion", ("choices.0.message",), "choices.*.message"),
    Shape("completion", ("choices.0.text", "choices.0.finish_reason"), "choices.*.text"),
    Shape("OpenAI Responses", ("object", "status", "output"), "output"),
    Shape("Anthropic message", ("role", "content", "stop_reason"), "content"),
    Shape("Gemini", ("candidates.0.content",), "candidates.*.content"),
)
API_REPLIES = (
    "choices.*.message",
    "choices.*.text",
    "candidates.*.content",
    "output",
    "message",
    "response",
    "content",
)
"""Where the text lies, in a field that holds an API's whole reply."""
MODEL_FIELDS = (
    "model",
    "model_id",
    "model_name",
    "generator",
    "provider.label",
    "provider.id",
    "request.model",
    "response.model",
    "response.body.model",
    "result.message.model",
    "output.model",
    "metadata.model",
)
UNFOLDED = "unfolded from"
"""In a record that was made of a log's turns, where they were, in words."""
ID_FIELDS = ("custom_id", "question_id", "prompt_id")
"""What stands for the prompt in a file that leaves it out."""

PAIRS = (
    *(
        (spelling.format("chosen"), spelling.format("rejected"))
        for spelling in ("{}", "{}_response", "response_{}", "text_{}", "{}_messages")
    ),
    ("preferred_output", "non_preferred_output"),
)
CONVERSATIONS = ("messages", "conversations", "conversation", "chat_messages", "chat", "dialogue")
DIALOGUES = (*CONVERSATIONS, "contents", *(side for pair in PAIRS for side in pair))
holds_a_dialogue = named(DIALOGUES)
HISTORIES = ("history", "chat_history", "conversation_history", "context")
REQUESTS = ("request", "request_body")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
QUESTIONS = ("prompt", "question", "query", "user_message", "user_prompt", "user_input")
MATERIALS = ("input", "context", "contexts", "passage", "document")
"""What an instruction or a question is about."""

_REPLY_WORDS = "response|answer|output|completion|generation|reply|replies|prediction|pred"
_MODEL_WORDS = "model|llm|assistant|bot|generated|predicted"
_TEXT_WORDS = "text|content|message|body"
_A_REPLY = re.compile(
    rf"(\w+_)?({_REPLY_WORDS})s?(_({_TEXT_WORDS}|[ab\d]))?"
    rf"|({_MODEL_WORDS}|agent)_({_TEXT_WORDS})|assistant|generated"
)
_THE_MODELS = re.compile(rf"response|predictions?|pred|assistant|({_MODEL_WORDS})_\w+")
_SOMEONE_ELSES = re.compile(
    r"(\w+_)?(gold|golden|ref|reference|expected|target|correct|ideal|true|truth|label|human|user"
    r"|customer|judge|grader|tool|has|is|n|num|max)_\w+"
)
_A_QUESTION = re.compile(
    rf"(?!system)(\w+_)?(prompt|question|query|input)(_text)?|(user|human|customer)_({_TEXT_WORDS})"
)
_A_COLUMN = re.compile(rf"({_MODEL_WORDS}|ai|agent|user|human|customer)_[a-z]+(?<!s)|[a-z]+_text")
# These may as well be the reference, the prompt or a grade.
_AMBIGUOUS = ("answer", "answers", "text", "content")
_VAGUE = ("result", "message", "hypothesis")


def reply_fields(*given: str | None) -> Wanted:
    """What marks a file's header, or its list of records: the given fields, or else any known."""
    replies = [shape.reply for shape in SHAPES if shape.reply]
    return _wanted(given, [*replies, *_AMBIGUOUS], names_a_reply)


def prompt_fields(given: str | None) -> Wanted:
    parts = [given, *given.split(",")] if given else []
    return _wanted(parts, [*QUESTIONS, "instruction", "text"], names_a_question)


def _wanted(given: Sequence[str | None], known: list[str], likely: Wanted) -> Wanted:
    if any(given):
        return named(filter(None, given))
    is_known = named([*known, *DIALOGUES, "mapping", "role"])
    return lambda name: is_known(name) or (likely(name) and not _may_be_a_title(name))


def _may_be_a_title(name: str) -> bool:
    """One above the header can end in a likely word, as "Support bot responses" does."""
    return " " in name.strip() and not _A_COLUMN.fullmatch(_snake(name))


def known_shape(record: Record) -> Shape | None:
    if source := record.fields.get(UNFOLDED):
        return Shape(source, (UNFOLDED,), "messages")
    return next((shape for shape in SHAPES if all(map(record.has, shape.signs))), None)


def find_shape(
    records: Sequence[Record], text_field: str | None, prompt_field: str | None
) -> Shape:
    """A file's shape, from its first records. The very first may be failed ones."""
    shape = next(filter(None, map(known_shape, records)), Shape())
    if text_field:
        return replace(shape, reply=text_field)
    return shape if shape.reply else replace(shape, reply=_reply_field(records, prompt_field))


def model_of(record: Record) -> Any:
    return first_of(record.fields, MODEL_FIELDS)


@lru_cache(maxsize=4096)
def names_a_question(name: str) -> bool:
    return bool(_A_QUESTION.fullmatch(_snake(name)))


@lru_cache(maxsize=4096)
def names_a_reply(name: str) -> bool:
    name = _snake(name)
    return bool(_A_REPLY.fullmatch(name)) and not _SOMEONE_ELSES.fullmatch(name)


@lru_cache(maxsize=4096)
def _snake(name: str) -> str:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return "_".join(words).casefold()


def _reply_field(records: Sequence[Record], prompt_field: str | None) -> str:
    """The one field that can hold the model's words. Two that can are refused."""
    names = {field_key(name): name for record in records[::-1] for name in record.fields}
    is_prompt = named((prompt_field or "").split(","))
    texts = {
        name: [_said(record, name) for record in records]
        for name in names.values()
        if not is_prompt(name)
        if names_a_reply(name) or _snake(name) in (*_AMBIGUOUS, *_VAGUE, *CONVERSATIONS)
    }
    chats = [name for name in texts if _snake(name) in CONVERSATIONS]
    plain = [name for name in texts if name not in chats and _snake(name) not in _VAGUE]
    clear = [name for name in plain if _snake(name) not in _AMBIGUOUS]
    # A grade or an extracted letter does not compete with prose.
    if prose := [name for name in clear if not _are_labels(texts[name])]:
        plain, clear = [name for name in plain if name in prose or name not in clear], prose
    # Nor does a conversation with its own rendering as one text.
    for chat in chats:
        plain = [n for n in plain if n in clear or not _holds_each(texts[n], texts[chat])]
    if any(_THE_MODELS.fullmatch(_snake(name)) for name in clear):
        found = clear
    else:
        found = plain if clear else plain + [name for name in chats if any(texts[name])]
    found = found or chats or list(texts)
    if len({repr(texts[name]) for name in found}) == 1:
        is_list = any(_is_samples(record.get(found[0])) for record in records)
        return f"{found[0]}.*" if is_list else found[0]
    fields = ", ".join(map(repr, found or list(records[0].fields)[:30]))
    raise records[0].error(
        f"cannot tell which field holds the model's response, among: {fields}. "
        f"Name it with {NAME_THE_REPLY}."
    )


def _said(record: Record, name: str) -> Any:
    """A field's value, such that one reply stored in two ways is equal."""
    value = record.get(name)
    try:
        turns = read_turns(value, transcripts=_snake(name) in CONVERSATIONS)
    except UnreadableError:
        return value
    if turns:
        value = turns[-1].text if turns[-1].role == "assistant" else None
    if is_blank(value):
        return None
    return split_reasoning(value).answer.strip() if isinstance(value, str) else value


def _are_labels(values: list[Any]) -> bool:
    given = [value for value in values if value is not None]
    return bool(given) and all(re.fullmatch(r"[!-~]{1,20}", str(value)) for value in given)


def _holds_each(wholes: list[Any], parts: list[Any]) -> bool:
    pairs = zip(wholes, parts, strict=True)
    return any(parts) and all(str(part or "") in str(whole) for whole, part in pairs)


def _is_samples(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, str) for v in value)
