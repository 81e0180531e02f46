"""The prose of a Markdown text: what is left without code, URLs, rules and table separators."""

import html
import re
from bisect import bisect_right
from collections.abc import Iterator

Span = tuple[int, int]
_Edit = tuple[int, int, str]

# Unicode noncharacters stand where something was removed, so that its neighbours stay apart.
REMOVED = "\ufdd0"
RULE = "\ufdd1"

_MAY_HAVE_BLOCKS = re.compile(r"\n(?: {4}|\t)|\n[ >]*+(?:[-*_=—―─] ?){3}")
_FRONT_MATTER = re.compile(r"---\r?\n[a-z_]+:.*+\n(?:(?:[\w-]+:| |- ).*+\n)*+---(?=\r?\n|\Z)")
_FENCE = re.compile(r"[ \t>]*+(?:(?:[-*+]|\d{1,9}[.)]) ++)?(`{3,}+(?!.*`)|~{3,}+(?!.*~))")
LIST_ITEM = re.compile(r"\s*+(?:[-*+•]|\d{1,9}[.)])\s")
_RULE = re.compile(r"[\s>]*+([-*_=—―─])(?: *+\1){2,}+\s*+")
_TABLE_SEPARATOR = re.compile(r"(?=.*\|)(?=.*-)[\s>|:+-]++")
_INLINE = re.compile(
    r"""
      (?<!`) (`{1,3}+) (?!`) .+? (?<!`) \1 (?!`)                          # code
    | (?:https?://|ftp://|mailto:|www\.) [!#-'*-;=?-Z_a-z~]+ (?<![.,:;!?*'])  # URL
    | (?<=\]) \( [^\s()]++ \)                                             # link target
    | (?P<entity> &\#?[0-9A-Za-z]{1,32}; )
    """,
    re.VERBOSE,
)
_INLINE_SIGNS = ("`", "://", "mailto:", "www.", "](", "&")


class Prose:
    """`text` is the prose, with REMOVED or RULE in place of each thing that was left out."""

    def __init__(self, source: str) -> None:
        self.left_out = 0
        """How many characters were left out, whitespace aside."""
        self.chars = len(source)
        """The length without what was removed. Zero when only whitespace is left."""
        self._ends = [0]
        self._shifts = [0]
        pieces: list[str] = []
        at = 0
        for start, end, replacement in _edits(source):
            pieces += (source[at:start], replacement)
            at = end
            if replacement in (REMOVED, RULE):
                self.left_out += sum(map(len, source[start:end].split()))
            self.chars -= end - start - (0 if replacement in (REMOVED, RULE) else len(replacement))
            self._shifts.append(self._shifts[-1] + end - start - len(replacement))
            self._ends.append(end - self._shifts[-1])
        self.text = "".join([*pieces, source[at:]])
        if not self.text.strip(f" \t\r\n{REMOVED}{RULE}"):
            self.chars = 0

    def source_offset(self, offset: int) -> int:
        """Where an offset in `text` lies in the source."""
        return offset + self._shifts[bisect_right(self._ends, offset) - 1]


def _edits(text: str) -> Iterator[_Edit]:
    at = 0
    if any(sign in text for sign in ("```", "~~~", "|")) or _MAY_HAVE_BLOCKS.search("\n" + text):
        for edit in _block_edits(text):
            yield from _inline_edits(text, at, edit[0])
            yield edit
            at = edit[1]
    yield from _inline_edits(text, at, len(text))


def _inline_edits(text: str, start: int, end: int) -> Iterator[_Edit]:
    stretch = text[start:end]
    if any(sign in stretch for sign in _INLINE_SIGNS):
        for match in _INLINE.finditer(stretch):
            replacement = html.unescape(match[0]) if match["entity"] else REMOVED
            # What is not an entity comes back longer than any that is.
            if len(replacement) <= 2:
                yield start + match.start(), start + match.end(), replacement or REMOVED


def _block_edits(text: str) -> Iterator[_Edit]:
    at = 0
    if front_matter := _FRONT_MATTER.match(text):
        at = front_matter.end()
        yield 0, at, REMOVED
    in_list, after_blank = False, True
    while at < len(text):
        end = _line_end(text, at)
        line = text[at:end]
        indented = line.startswith(("    ", "\t"))
        if not line.strip():
            after_blank, at = True, end + 1
            continue
        if fence := _FENCE.match(line):
            end = _fence_end(text, end, fence[1])
            yield at, end, REMOVED
        elif _RULE.fullmatch(line):
            yield at, end, RULE
        elif "|" in line and _TABLE_SEPARATOR.fullmatch(line):
            yield at, end, REMOVED
        elif LIST_ITEM.match(line):
            in_list = True
        elif indented and after_blank and not in_list:
            end = _indented_end(text, end)
            yield at, end, REMOVED
        elif after_blank and not line[0].isspace():
            in_list = False
        after_blank, at = False, end + 1


def _line_end(text: str, at: int) -> int:
    end = text.find("\n", at)
    return len(text) if end < 0 else end


def _fence_end(text: str, end: int, fence: str) -> int:
    """A fence that truncation left open runs to the end."""
    while end < len(text):
        start, end = end + 1, _line_end(text, end + 1)
        line = text[start:end].strip(" \t\r>")
        if line.startswith(fence) and not line.strip(fence[0]):
            break
    return end


def _indented_end(text: str, end: int) -> int:
    while text.startswith(("\n    ", "\n\t"), end):
        end = _line_end(text, end + 1)
    return end
