"""Dashes as a reader sees them: a run is one mark, and a range, a minus or a flag is none."""

import re
from collections.abc import Iterable

from emdash_guard.markers.prose import Span

EM_DASHES = "\u2014\u2e3a\u2e3b\ufe31\ufe58"
EN_DASHES = "\u2013\ufe32"
HORIZONTAL_BAR = "\u2015"
FLAG_OPENERS = "([`'\"/="
"""What may stand before `--flag`, besides a space."""

_SPACES = " \t\xa0\u2009\u200a\u202f"
_CONTEXT = 24

# Each pattern opens with a single character or class, which `re` scans for quickly.
_EM = re.compile(f"[{EM_DASHES}][{EM_DASHES}]*")
_EN = re.compile(f"[{EN_DASHES}][{EN_DASHES}]*")
_BAR = re.compile(
    "[\u2015\u2500](?:(?<=\u2015)\u2015*|(?<![\u2500-\u257f].)\u2500(?![\u2500-\u257f]))"
)
_DOUBLE_HYPHEN = re.compile(r"--(?<![-<|]--)(?<!<!--)(?<!\|:--)-?+(?![->|]|:\|)")
_SPACED_HYPHEN = re.compile(f"-(?<=[{_SPACES}]-)(?=[{_SPACES}])")
# What a cut leaves of a range or a flag when it falls right after the mark or the dollar sign.
_UNFINISHED = re.compile(
    rf"(?<=\d)\u2013(?:\Z|\$)|(?<![^\n{_SPACES}{re.escape(FLAG_OPENERS)}])--\Z"
)

_UNIT = r"(?:%|°[CF]?|[kKMs]|st|nd|rd|th|[年月日時时点]|\s?(?:[ap]\.?m\.?|[AP]\.?M\.?|BCE?|AD|CE))?"
_NUMBER_BEFORE = re.compile(rf"(\d+){_UNIT}[{_SPACES}]?\Z")
_NUMBER_AFTER = re.compile(rf"[{_SPACES}]?[$€£¥]?(\d+)")
_NAME_BEFORE = re.compile(r"\b[A-Z]\w*\.?\Z")
_TERM_BEFORE = re.compile(r"(?:\d|(?<![^\s(\d])[b-z]) \Z")
_TERM_AFTER = re.compile(r" (?:\d|[b-z](?![\w'’-]))")


def em_dashes(text: str) -> list[Span]:
    return [run.span() for run in _EM.finditer(text) if not _is_rising_range(run)]


def en_dashes(text: str) -> list[Span]:
    return _finished(text, _en_dashes(text))


def horizontal_bars(text: str) -> list[Span]:
    """U+2015, and the pair of box-drawing lines that Chinese and Japanese text uses for it."""
    return [run.span() for run in _BAR.finditer(text) if not _is_rising_range(run)]


def double_hyphens(text: str) -> list[Span]:
    return _finished(text, _double_hyphens(text))


def spaced_hyphens(text: str) -> list[Span]:
    return [run.span() for run in _SPACED_HYPHEN.finditer(text) if _spaced_hyphen_breaks(run)]


def em_and_en_dashes(text: str) -> list[Span]:
    return _join_runs(em_dashes(text) + en_dashes(text))


def any_dashes(text: str) -> list[Span]:
    """Unfinished ranges and flags included, as literal counting has it."""
    kinds = (em_dashes, _en_dashes, horizontal_bars, _double_hyphens, spaced_hyphens)
    return _join_runs(span for find in kinds for span in find(text))


def any_prose_dashes(text: str) -> list[Span]:
    return _finished(text, any_dashes(text))


def _en_dashes(text: str) -> list[Span]:
    return [run.span() for run in _EN.finditer(text) if not _is_range_or_minus(run)]


def _double_hyphens(text: str) -> list[Span]:
    return [run.span() for run in _DOUBLE_HYPHEN.finditer(text) if _double_hyphen_breaks(run)]


def _finished(text: str, spans: list[Span]) -> list[Span]:
    return [span for span in spans if not _UNFINISHED.match(text, span[0])]


def _join_runs(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _around(run: re.Match[str]) -> tuple[str, str]:
    """The text on each side, on the same line. It is bounded, to keep counting linear."""
    start, end = run.span()
    before = run.string[max(start - _CONTEXT, 0) : start]
    return before.rpartition("\n")[2], run.string[end : end + _CONTEXT].partition("\n")[0]


def _numbers_around(run: re.Match[str]) -> tuple[str, str] | None:
    right = _NUMBER_AFTER.match(run.string, run.end(), run.end() + _CONTEXT)
    left = right and _NUMBER_BEFORE.search(_around(run)[0])
    return (left[1], right[1]) if left and right else None


def _joins_numbers(run: re.Match[str]) -> bool:
    numbers = _numbers_around(run)
    # "In 1999 - 20 years on" is a break.
    return numbers is not None and not (len(numbers[0]) == 4 and len(numbers[1]) < 4)


def _is_rising_range(run: re.Match[str]) -> bool:
    """A long dash is seldom a range, so it must be single, unspaced and between rising numbers."""
    start, end = run.span()
    if end - start > 1 or not run.string[end : end + 1].isdigit():
        return False
    numbers = _numbers_around(run)
    closed = not run.string[start - 1].isspace()
    return closed and numbers is not None and int(numbers[0]) < int(numbers[1])


def _is_range_or_minus(run: re.Match[str]) -> bool:
    before, after = _around(run)
    left, right = before[-1:], after[:1]
    if right.isdigit() or (left.isdigit() and right.isalpha()):
        return True
    return _joins_numbers(run) or (right.isupper() and bool(_NAME_BEFORE.search(before)))


def _double_hyphen_breaks(run: re.Match[str]) -> bool:
    before, after = _around(run)
    is_flag = after[:1].isalpha() and after[0].isascii() and before[-1:] in _SPACES + FLAG_OPENERS
    is_rule = not (before + after).strip(f"{_SPACES}\r|:-")
    return not (is_flag or is_rule or _joins_numbers(run))


def _spaced_hyphen_breaks(run: re.Match[str]) -> bool:
    before, after = _around(run)
    is_bullet = not before.strip(f"{_SPACES}>*+-")
    opens_a_cell = before.rstrip().endswith(("|", "│", "<br>")) or after.lstrip().startswith("|")
    if is_bullet or opens_a_cell or not after.strip():
        return False
    has_variable = before[-2].isalpha() or after[1].isalpha()
    is_subtraction = has_variable and _TERM_AFTER.match(after) and _TERM_BEFORE.search(before)
    return not (is_subtraction or _joins_numbers(run))
