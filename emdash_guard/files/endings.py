"""How a stored reply ended: whether it was cut short, blocked or failed."""

import re
from collections.abc import Iterable
from typing import Any

from emdash_guard.files.record import field_key, first_of, lookup, named, opened

FINISHED = frozenset(
    {"stop", "end_turn", "stop_sequence", "eos", "eos_token", "end", "complete", "completed"}
    | {"tool_calls", "tool_use", "function_call"}
)
CUT_SHORT = frozenset(
    {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"}
)
"""With `FINISHED`, the finish reasons with which an endpoint gives an answer."""

_FINISH_FIELDS = (
    "finish_reason",
    "stop_reason",
    "done_reason",
    "incomplete_details.reason",
    "finish_details.type",
    "response_metadata.finish_reason",
    "details.finish_reason",
    "meta_info.finish_reason.type",
)
_ERROR_FIELDS = (
    "fault",
    "error",
    "error_message",
    "exception",
    "is_error",
    "is_api_error_message",
    "prompt_feedback.block_reason",
)
_STATUS_FIELDS = ("status_code", "http_status", "status", "level")
_SAYS_HOW = named((*_FINISH_FIELDS, *_ERROR_FIELDS, *_STATUS_FIELDS, "truncated"))

# These are matched without case, spaces, `_` or `-`, and so also in `FinishReason.MAX_TOKENS`.
_NOTHING = re.compile(
    r"none|null|nil|nan|n/?a|<na>|#n/a|undefined|false|f|no|noerror|ok|success|0(\.\d+)?|\[\]|\{\}|"
)
_FAILED = re.compile(
    r"[45]\d\d(\.0)?|(\w+\.)?(error(ed)?|fail(ed|ure)|expired|cancell?ed|timeout|filtered|blocked)"
)
_CUT_SHORT = re.compile("length|max.*token|contextwindow|tokenlimit")
_ABNORMAL = re.compile(
    "filter|safety|block|refus|recitation|prohibit|spii|guardrail|moderat|malformed|error|fail"
    "|abort|cancel|timeout|interrupt|insufficient"
)


def ending(holders: Iterable[Any], absent: bool = False) -> tuple[bool, str | None]:
    """Whether the reply was cut short, and its fault, as the objects around it say.

    `absent` says that there is no reply, so that weaker signs of a failure count too.
    """
    truncated = False
    for holder in holders:
        if absent and _FAILED.fullmatch(kind := _word(lookup(holder, "type"))):
            return False, _cause(first_of(holder, _ERROR_FIELDS) or kind)
        if not (isinstance(holder, dict) and any(map(_SAYS_HOW, holder))):
            continue
        if error := next(filter(_is_error, (lookup(holder, n) for n in _ERROR_FIELDS)), None):
            return False, _cause(error)
        # An eval's `status: failed` beside a reply is its grade.
        status = _word(first_of(holder, _STATUS_FIELDS))
        if _FAILED.fullmatch(status) and (absent or not status.startswith("fail")):
            return False, f"its status is {status}"
        reason = first_of(holder, _FINISH_FIELDS)
        if _ABNORMAL.search(_word(reason)) or (absent and _word(reason) == "other"):
            return False, f"its finish reason is {str(reason)[:60]!r}"
        truncated |= bool(_CUT_SHORT.search(_word(reason)))
        truncated |= _word(lookup(holder, "truncated")) in ("true", "t", "1", "1.0", "yes")
    return truncated, None


def ends_in_a_call(holder: Any) -> bool:
    return bool(re.search("tool|function", _word(first_of(holder, _FINISH_FIELDS))))


def _is_error(value: Any) -> bool:
    if isinstance(value, dict):  # A table gives every row the columns of an error.
        return any(map(_is_error, value.values()))
    return not _NOTHING.fullmatch(_word(value))


def _word(value: Any) -> str:
    return field_key(str(value)[:80])


def _cause(error: Any) -> str:
    if error is True:
        return "it is marked as an error"
    cause = first_of(opened(error), ("error.message", "message", "code", "type"))
    return str(cause or error)[:200]
