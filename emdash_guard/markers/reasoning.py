"""Telling a model's reasoning from its answer, in decoded text."""

import re
from dataclasses import dataclass

_THINK_OPEN = re.compile(r"\s*+<think>")
_THINK_CLOSE = "</think>"

_HARMONY_START = re.compile(
    r"\s*+(?:(?:<\|start\|>)?(?:assistant)?<\|channel\|>|(?:analysis|final)<\|message\|>)"
)
_HARMONY_NEXT = "<|end|><|start|>assistant"
_HARMONY_END = re.compile(r"<\|(?:end|return|call|start)\|>")
_FINAL_HEADER = re.compile(r"(?:^\s*|<\|channel\|>\s*)final\b")

# With its control tokens dropped, harmony's channel names are glued to the text around them.
_ANALYSIS = re.compile(r"\s*+(?:assistant)?analysis")
_GLUED_ANALYSIS = re.compile(r"\s*+(?:assistant)?analysis(?=[A-Z\u3400-\u9fff])")
_FINAL = "assistantfinal"
_GLUED_FINAL = re.compile(r"\s*+assistantfinal(?=[^\sa-z?.,:])")

_QUOTED = re.compile(r"(?:[`“‘「(]|(?:^|\s)(?:[\"']|\*\*?))\Z")
_MID_SENTENCE = re.compile(r"[^\s.!?。] \Z")


@dataclass(frozen=True)
class Split:
    reasoning: str
    answer: str
    """Empty when the text never got past its reasoning."""


def split_reasoning(text: str, *, starts_in_reasoning: bool = False) -> Split:
    """Split off `<think>` or harmony reasoning. Text without any is the answer, unchanged.

    `starts_in_reasoning` says that the prompt left the reasoning open.
    """
    if _HARMONY_START.match(text) or (starts_in_reasoning and _HARMONY_NEXT in text):
        return _split_harmony(text)
    if _THINK_OPEN.match(text):
        return _split_think(text)
    if analysis := _ANALYSIS.match(text):
        final = _find_unquoted(text, _FINAL)
        if final >= 0 or _GLUED_ANALYSIS.match(text):
            return _cut(text, analysis.end(), final, _FINAL)
    if final_only := _GLUED_FINAL.match(text):
        return Split("", text[final_only.end() :].strip())
    return _split_unopened(text, starts_in_reasoning)


def _cut(text: str, start: int, at: int, closer: str) -> Split:
    if at < 0:
        return Split(text[start:].strip(), "")
    return Split(text[start:at].strip(), text[at + len(closer) :].strip())


def _split_think(text: str) -> Split:
    thoughts, at = [], 0
    while opening := _THINK_OPEN.match(text, at):
        close = text.find(_THINK_CLOSE, opening.end())
        end = len(text) if close < 0 else close
        thoughts.append(text[opening.end() : end])
        at = min(end + len(_THINK_CLOSE), len(text))
    return Split("\n".join(thoughts).strip(), text[at:].strip())


def _split_unopened(text: str, starts_in_reasoning: bool) -> Split:
    if starts_in_reasoning:
        if (close := text.find(_THINK_CLOSE)) >= 0:
            return _cut(text, 0, close, _THINK_CLOSE)
        return _cut(text, 0, _find_unquoted(text, _FINAL), _FINAL)
    close = _find_unquoted(text, _THINK_CLOSE)
    if close >= 0 and text.count("```", 0, close) % 2 == 0 and "<think>" not in text[:close]:
        return _cut(text, 0, close, _THINK_CLOSE)
    close = _find_unquoted(text, _HARMONY_NEXT)
    if close >= 0 and "<|channel|>" not in text[:close]:
        return _split_harmony(text)
    return Split("", text)


def _split_harmony(text: str) -> Split:
    reasoning, answer = [], []
    for message in _HARMONY_END.split(text):
        header, found, body = message.partition("<|message|>")
        if found and _FINAL_HEADER.search(header):
            answer.append(body)
        elif found:
            reasoning.append(body)
        elif not reasoning and "<|channel|>" not in header:  # Its header was in the prompt.
            reasoning.append(header)
    return Split("\n".join(reasoning).strip(), "\n".join(answer).strip())


def _find_unquoted(text: str, delimiter: str) -> int:
    """Where the delimiter is first used rather than talked about, or -1."""
    at = text.find(delimiter)
    while at >= 0:
        end = at + len(delimiter)
        before, after = text[max(at - 3, 0) : at], text[end : end + 1]
        as_a_word = _MID_SENTENCE.search(before) and after in " .,:;?!)"
        if not (as_a_word or _QUOTED.search(before)):
            break
        at = text.find(delimiter, end)
    return at
