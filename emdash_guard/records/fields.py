"""What the name of a field says about it: a reply, a prompt, a model, or someone else's text.

`SHAPES` lists the few tools whose files cannot be read from the names of their fields alone.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

from emdash_guard.records.record import Record, Wanted, first_of, named

NAME_THE_REPLY = "--text-field (in pytest, --emdash-text-field)"
NAME_THE_PROMPT = "--prompt-field (in pytest, --emdash-prompt-field; in a suite, prompt_field)"


@dataclass(frozen=True)
class Shape:
    """Where a file keeps its replies and its prompts.

    Each field is given as a dotted path, in which `*` stands for every item of a list.
    """

    name: str = ""
    required_fields: tuple[str, ...] = ()
    """A record with all of these fields has this shape."""
    reply: str | None = None
    """It holds text, a message, a conversation or an API's response. None in a file of prompts."""
    prompt: str | None = None
    """If this is None, the prompt is found by the names of the fields."""
    inside: str | None = None
    """Where the records lie in a JSON file that has other lists too."""
    graded: bool = False
    """Whether the record's `error` may be a failed assertion about a good reply."""
    verbatim: bool = False
    """Whether the reply is known to be the model's own text, whatever it looks like."""
    transcript: str | None = None
    """A conversation that ends in the reply, and may hold earlier ones."""
    echoes: bool = False
    """Whether the stored text opens with its prompt."""
    not_the_reply: frozenset[str] | None = None
    """Fields that look like the reply but are not. None forbids reading it from any other field."""

    def describe(self, fields: str) -> str:
        """The fields that were read, with the tool's name if it is known, for reports."""
        return f"{fields} ({self.name})" if self.name else fields


SHAPES = (
    Shape(
        "emdash-guard run",
        ("response", "messages", "sampling", "sample", "format"),
        "response",
        "messages",
        verbatim=True,
    ),
    Shape(
        "inspect-ai",
        ("input", "messages", "output.choices"),
        "output",
        "messages",
        "samples",
        transcript="messages",
    ),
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
    Shape("MT-Bench questions", ("question_id", "turns.0"), None, "turns"),
)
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
    "message.model",
    "model_version",
    "attributes.llm.model_name",
)
ID_FIELDS = ("custom_id", "question_id", "prompt_id")
"""The fields that identify a prompt in a file that does not hold its text."""

PAIRS = (
    *(
        (spelling.format("chosen"), spelling.format("rejected"))
        for spelling in ("{}", "{}_response", "response_{}", "text_{}", "{}_messages")
    ),
    ("preferred_output", "non_preferred_output"),
)
CONVERSATIONS = ("messages", "conversations", "conversation", "chat_messages", "chat", "dialogue")
DIALOGUES = (*CONVERSATIONS, "contents", "input_messages", *chain.from_iterable(PAIRS))
holds_a_dialogue = named(DIALOGUES)
HISTORIES = ("history", "chat_history", "conversation_history", "context")
REQUESTS = ("request", "request_body", "body", "params", "input", "inputs", "model_input")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
QUESTIONS = ("prompt", "question", "query", "user_message", "user_prompt", "user_input")
CONTEXTS = ("input", "context", "contexts", "passage", "document")
"""The fields with the text that an instruction or a question is about."""

_REPLY_WORDS = "response|answer|output|completion|generation|reply|replies|prediction|predict|pred"
_MODEL_WORDS = "model|llm|assistant|bot|ai|generated|predicted"
_TEXT_WORDS = "text|content|message|messages|body"
_A_REPLY = re.compile(
    rf"(\w+_)?({_REPLY_WORDS})s?(_({_TEXT_WORDS}|[ab\d]))?(_json)?"
    rf"|({_MODEL_WORDS}|agent)_({_TEXT_WORDS})s?|assistant(_\d+)?|generated"
)
_MODEL_TEXT = re.compile(rf"response|predict(ions?)?|pred|assistant|({_MODEL_WORDS})_\w+")
_SOMEONE_ELSES = re.compile(
    r"(\w+_)?(gold|golden|ref|reference|expected|target|correct|ideal|true|truth|label|human|user"
    r"|customer|judge|grader|tool|function|has|is|n|num|max)_\w+"
)
_NO_REPLY = re.compile(
    r"(\w+_)?(prompt|question|query|instruction|input|request|system|context|passage|document|doc"
    r"|problem|task|topic|title|subject|reasoning|thinking|thought|gold|reference|expected|target"
    r"|ideal|truth|label|user|human|judge|judge?ment|grader|grading|feedback|comment|note|critique"
    r"|score|metric|usage|token|cost|count|tool|call|error|exception|traceback|example|shot|demo"
    r"|schema|config|param|argument|id|url|path|name|date|time|timestamp|at|tag|category)s?"
    r"(_(text|body|messages?|content|details|json|template))*"
)
_A_QUESTION = re.compile(
    rf"(?!system)(\w+_)?(prompt|question|query|input)(_text)?|(user|human|customer)_({_TEXT_WORDS})"
)
_A_COLUMN = re.compile(rf"({_MODEL_WORDS}|agent|user|human|customer)_[a-z]+(?<!s)|[a-z]+_text")
AMBIGUOUS = ("answer", "answers", "text", "content")
"""These fields may hold the reply, but as often hold a reference answer, a prompt or a grade."""
VAGUE = ("result", "message", "hypothesis")
SAMPLES = ("choices", "candidates")
"""An API's list of replies, or else the options of a multiple-choice question."""


def reply_fields(*given: str | None) -> Wanted:
    """A test for the given fields, or else for any usual name of a reply. It finds the header."""
    parts = [part for names in filter(None, given) for part in (names, *names.split(","))]
    return _wanted(parts, ["resps", *SAMPLES, *AMBIGUOUS], names_a_reply)


def prompt_fields(given: str | None) -> Wanted:
    parts = [given, *given.split(",")] if given else []
    return _wanted(parts, [*QUESTIONS, "instruction", "text"], names_a_question)


def _wanted(given: Sequence[str | None], known: list[str], likely: Wanted) -> Wanted:
    if any(given):
        return named(filter(None, given))
    is_known = named([*known, *DIALOGUES, "mapping", "role"])

    def is_wanted(name: str) -> bool:
        parts = [name] if " " in name.strip() else name.split(".")
        return any(is_known(p) or (likely(p) and not _may_be_a_title(p)) for p in parts)

    return is_wanted


def _may_be_a_title(name: str) -> bool:
    """A title above the header may end like a field's name, as "Support bot responses" does."""
    return " " in name.strip() and not _A_COLUMN.fullmatch(snake(name))


def known_shape(record: Record) -> Shape | None:
    return next((shape for shape in SHAPES if all(map(record.has, shape.required_fields))), None)


def model_of(record: Record) -> Any:
    return first_of(record.fields, MODEL_FIELDS)


@lru_cache(maxsize=4096)
def names_a_question(name: str) -> bool:
    return bool(_A_QUESTION.fullmatch(snake(name)))


@lru_cache(maxsize=4096)
def names_a_reply(name: str) -> bool:
    name = snake(name)
    return bool(_A_REPLY.fullmatch(name)) and not _SOMEONE_ELSES.fullmatch(name)


def names_model_text(name: str) -> bool:
    """Whether the name can only mean the model's text. `response` does, but `output` may not."""
    return bool(_MODEL_TEXT.fullmatch(snake(name)))


@lru_cache(maxsize=4096)
def names_no_reply(name: str) -> bool:
    """Whether it is plainly something else, such as a prompt, a reference or a count."""
    words = snake(name)
    is_other = _NO_REPLY.fullmatch(words) or _SOMEONE_ELSES.fullmatch(words)
    return bool(is_other) and not names_a_reply(name)


@lru_cache(maxsize=4096)
def snake(name: str) -> str:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return "_".join(words).casefold()
