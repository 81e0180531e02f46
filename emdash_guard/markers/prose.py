"""The prose of an answer: what is left without code, URLs, rules and table separators."""

import html
import json
import re
from bisect import bisect_right
from collections.abc import Iterator

from emdash_guard.markers.code import JSON_STRING, is_json, is_prose

Span = tuple[int, int]
_Edit = tuple[int, int, str]

# Unicode noncharacters stand where something was removed, so that its neighbours stay apart.
REMOVED = "\ufdd0"
RULE = "\ufdd1"
LIST_ITEM = re.compile(r"\s*+(?:[-*+•]|\d{1,9}[.)])\s")

_NEXT_STRING = "\n\n"
_DEEPEST_FENCE = 2
_MAY_HAVE_BLOCKS = re.compile(r"\n(?: {4}|\t|[ >]*+(?:[-*_=—―─] ?){3})")
_FRONT_MATTER = re.compile(r"---\r?\n[a-z_]+:.*+\n(?:(?:[\w-]+:| |- ).*+\n)*+---(?=\r?\n|\Z)")
_FENCE = re.compile(
    r"[ \t>]*+(?:(?:[-*+]|\d{1,9}[.)]) ++)?(`{3,}+(?!.*`)|~{3,}+(?!.*~))\s*+([\w+#-]*+)"
)
_INDENTED = re.compile(r"(?:(?:\n[ \t\r]*+(?=\n))*+\n(?: {4}|\t).*+)*+")
_RULE = re.compile(r"[\s>]*+([-*_=—―─])(?: *+\1){2,}+\s*+")
_TABLE_SEPARATOR = re.compile(r"(?=.*\|)(?=.*-)[\s>|:+-]++")
_INLINE_PARTS = r"""
  (?=[`hfmw(&\\]) (?:  # one test rules out most places
      (?<!`) (`{1,3}+) (?!`) (?P<code> .+? ) (?<!`) \1 (?!`)
    | (?:https?://|ftp://|mailto:|www\.) [!#-'*-;=?-Z_a-z~]+ (?<![.,:;!?*'])  # URL
    | (?<=\]) \( [^\s()]++ \)                                             # link target
    | (?P<entity> &(?:amp;){0,3} \#?[0-9A-Za-z]{1,32}; )
    | (?P<escape> (?:\\{1,2}u[dD][89abAB][0-9a-fA-F]{2})? \\{1,2}u[0-9a-fA-F]{4} %s )
  )
"""
_INLINE = re.compile(_INLINE_PARTS % "", re.VERBOSE)
_INLINE_IN_JSON = re.compile(_INLINE_PARTS % r'| \\["\\/bfnrt]', re.VERBOSE)
_INLINE_SIGNS = ("`", "://", "mailto:", "www.", "](", "&", "\\")


class Prose:
    """`text` is the prose, with REMOVED or RULE in place of each thing that was left out."""

    def __init__(self, source: str) -> None:
        self.left_out = 0
        """How many characters were left out, whitespace aside."""
        self._ends = [0]
        self._shifts = [0]
        pieces: list[str] = []
        at = 0
        for start, end, replacement in _edits(source):
            pieces += (source[at:start], replacement)
            at = end
            if replacement in (REMOVED, RULE, _NEXT_STRING):
                self.left_out += sum(map(len, source[start:end].split()))
            self._shifts.append(self._shifts[-1] + end - start - len(replacement))
            self._ends.append(end - self._shifts[-1])
        self.text = "".join([*pieces, source[at:]])

    def source_offset(self, offset: int) -> int:
        """Where an offset in `text` lies in the source."""
        return offset + self._shifts[bisect_right(self._ends, offset) - 1]


def _edits(text: str) -> Iterator[_Edit]:
    if '"' in text and is_json(text) and (strings := _json_strings(text, 0, len(text))):
        return _json_edits(text, 0, len(text), strings)
    if any(sign in text for sign in ("```", "~~~", "|")) or _MAY_HAVE_BLOCKS.search("\n" + text):
        return _markdown_edits(text, 0, len(text), depth=0)
    return _inline_edits(text, 0, len(text))


def _inline_edits(
    text: str, start: int, end: int, parts: re.Pattern[str] = _INLINE
) -> Iterator[_Edit]:
    stretch = text[start:end]
    if not any(sign in stretch for sign in _INLINE_SIGNS):
        return
    for match in parts.finditer(stretch):
        left, right = start + match.start(), start + match.end()
        if match[1] == "```" and parts is _INLINE and is_prose(match["code"]):  # a one-line fence
            yield from ((left, left + 3, REMOVED), (right - 3, right, REMOVED))
        elif len(replacement := _decoded(match)) <= 2:  # what is no entity comes back longer
            yield left, right, replacement or REMOVED


def _decoded(match: re.Match[str]) -> str:
    """What an entity or an escape stands for, even if it was escaped twice. Else nothing."""
    if entity := match["entity"]:
        return html.unescape(re.sub("&(?:amp;)+(?=.)", "&", entity))
    if escape := match["escape"]:
        return str(json.loads('"' + escape.replace("\\\\u", "\\u") + '"'))
    return ""


def _json_strings(text: str, start: int, end: int) -> list[Span]:
    """The values, not the keys."""
    strings = JSON_STRING.finditer(text, start, end)
    return [string.span("text") for string in strings if string["text"] and not string["key"]]


def _json_edits(text: str, start: int, end: int, strings: list[Span]) -> Iterator[_Edit]:
    """Leave only these strings, each as a paragraph."""
    at = start
    for left, right in strings:
        yield at, left, REMOVED if at == start else _NEXT_STRING
        yield from _inline_edits(text, left, right, _INLINE_IN_JSON)
        at = right
    if at < end:
        yield at, end, REMOVED


def _markdown_edits(text: str, at: int, limit: int, depth: int) -> Iterator[_Edit]:
    for start, end, edits in _blocks(text, at, limit, depth):
        yield from _inline_edits(text, at, start)
        yield from edits
        at = end
    yield from _inline_edits(text, at, limit)


def _blocks(text: str, at: int, limit: int, depth: int) -> Iterator[tuple[int, int, list[_Edit]]]:
    """Each stretch that is no plain Markdown, with its edits."""
    if front_matter := _FRONT_MATTER.match(text, at, limit):
        start, at = front_matter.span()
        yield start, at, [(start, at, REMOVED)]
    in_list, after_blank, prose_until = False, True, 0
    while at < limit:
        end = _line_end(text, at, limit)
        line = text[at:end]
        if not line.strip():
            after_blank, at = True, end + 1
            continue
        edits = []
        if fence := _FENCE.match(line):
            body, end = _fence_end(text, end, limit, fence[1])
            edits = _code_edits(text, (at, end), body, fence[2].lower(), depth)
        elif _RULE.fullmatch(line):
            edits = [(at, end, RULE)]
        elif "|" in line and _TABLE_SEPARATOR.fullmatch(line):
            edits = [(at, end, REMOVED)]
        elif LIST_ITEM.match(line):
            in_list = True
        elif line.startswith(("    ", "\t")) and after_blank and not in_list and at >= prose_until:
            block_end = _indented_end(text, end, limit)
            if is_prose(text[at:block_end]):
                prose_until = block_end
            else:
                end = block_end
                edits = _code_edits(text, (at, end), (at, end), "", _DEEPEST_FENCE)
        elif after_blank and not line[0].isspace():
            in_list = False
        if edits:
            yield at, end, edits
        after_blank, at = False, end + 1


def _code_edits(text: str, whole: Span, body: Span, label: str, depth: int) -> list[_Edit]:
    """Take out a block that is set as code, but for the prose in it."""
    code = text[slice(*body)]
    if is_json(code):
        strings = [span for span in _json_strings(text, *body) if _is_prose_string(text, span)]
        return list(_json_edits(text, *whole, strings))
    if depth >= _DEEPEST_FENCE or not code or not is_prose(code, label):
        return [(*whole, REMOVED)]
    closing = [(body[1], whole[1], REMOVED)] if body[1] < whole[1] else []
    return [(whole[0], body[0] - 1, REMOVED), *_markdown_edits(text, *body, depth + 1), *closing]


def _is_prose_string(text: str, span: Span) -> bool:
    string = text[slice(*span)]
    return is_prose(_INLINE_IN_JSON.sub(lambda match: _decoded(match) or "x", string))


def _line_end(text: str, at: int, limit: int) -> int:
    end = text.find("\n", at, limit)
    return limit if end < 0 else end


def _fence_end(text: str, end: int, limit: int, fence: str) -> tuple[Span, int]:
    """A fence's body, and its end. One that truncation left open runs to the limit."""
    first = min(end + 1, limit)
    while end < limit:
        start, end = end + 1, _line_end(text, end + 1, limit)
        line = text[start:end].strip(" \t\r>")
        if line.startswith(fence) and not line.strip(fence[0]):
            return (first, start), end
    return (first, limit), limit


def _indented_end(text: str, end: int, limit: int) -> int:
    more = _INDENTED.match(text, end, limit)
    return more.end() if more else end
