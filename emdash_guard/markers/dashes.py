"""Finding dashes as a reader sees them.

Several dashes in a row are one mark. A range (1990–95), a minus sign or a flag (--help) is not one.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from emdash_guard.markers.prose import Span

EM_DASHES = "\u2014\u2e3a\u2e3b\ufe31\ufe58"
EN_DASHES = "\u2013\ufe32\u2012"
HORIZONTAL_BAR = "\u2015"
RANGE_DASHES = "\u2013\u2012"
BOX_LINE = "\u2500"
HYPHENS = "-\u2010\u2011"
WIDE_HYPHENS = "\uff0d\ufe63"
ALL_DASHES = EM_DASHES + EN_DASHES + HORIZONTAL_BAR + BOX_LINE + WIDE_HYPHENS + HYPHENS
FLAG_OPENERS = "([`'\"/="
"""What may stand before `--flag`, besides a space."""

SPACES = " \t\xa0\u2009\u200a\u202f"
_CONTEXT = 24

_EM = re.compile(f"[{EM_DASHES}]+")
_EN = re.compile(f"[{EN_DASHES}]+")
_BAR = re.compile(
    "[\u2015\u2500](?:(?<=\u2015)\u2015*|(?<![\u2500-\u257f].)\u2500?+(?![\u2500-\u257f]))"
)
_DOUBLE_HYPHEN = re.compile(r"--(?<![-<|]--)(?<!<!--)(?<!\|:--)(?<!\bxn--)-*+(?![>|]|:\|)")
_SPACED_HYPHEN = re.compile(f"[{HYPHENS}](?=[{SPACES}])(?:(?<=[{SPACES}].)|(?<=[a-zà-ÿ]{{2}}-))")
_WIDE_HYPHEN = re.compile(f"[{WIDE_HYPHENS}]+")
# A range or a flag that was cut off just after its dash or its dollar sign, as in "5–" or "5–$".
_UNFINISHED = re.compile(
    rf"(?<=\d)[{RANGE_DASHES}](?:\Z|\$)|(?<![^\n{SPACES}{re.escape(FLAG_OPENERS)}])--\Z"
)

_UNIT = r"(?:%|°[CF]?|[kKMs]|st|nd|rd|th|[年月日時时点]|\s?(?:[ap]\.?m\.?|[AP]\.?M\.?|BCE?|AD|CE))?"
_NUMBER_BEFORE = re.compile(rf"(\d+){_UNIT}[{SPACES}]?\Z")
_NUMBER_AFTER = re.compile(rf"[{SPACES}]?[$€£¥]?(\d+)")
_NAME_BEFORE = re.compile(r"\b[A-Z]\w*\.?\Z")
_FLAG = re.compile(r"\d?[a-zA-Z]")
# A bare "--" ends a command's options, as in "git checkout -- file" and "npm test -- --watch".
_COMMAND_BEFORE = re.compile(
    r"""\b (?:
        (?: git [ ] (?:add|blame|checkout|clean|diff|grep|log|reset|restore|rm|show|stash)
          | (?:npm|pnpm|yarn|bun) [ ] (?:create|exec|init|run|start|test)
          | cargo [ ] (?:bench|clippy|fmt|run|test) | kubectl [ ] (?:debug|exec|run)
        ) (?:[ ]-\S++)*+ (?:[ ][a-z]++(?=[ ]))?
      | chmod | cp | grep | ls | mv | rm
    ) (?: [ ] (?=HEAD|\w*+[-/~^=:.]\S|\w*\d) [^\s,]++ )*+ [ ] \Z""",
    re.VERBOSE,
)
_LONGEST_COMMAND = 80
_ARGUMENT_AFTER = re.compile(r" (?:--?[a-zA-Z]|\.{0,2}/\w)")
# The second half of "pre- and post-war" or "Ein- und Ausgang".
_SUSPENDED = re.compile(
    r"\s(?:and|n?or|to|through|vs|versus|und|oder|bis|bzw|en|of|och|og|eller|ja)\b"
)

_VARIABLE = "[b-zα-ω]"
_TERM_BEFORE = re.compile(rf"(?:\d|(?<![^\s(\[\d=+*/^]){_VARIABLE}|[}}²³]) \Z")
_TERM_AFTER = re.compile(rf" \(?(?:\d|{_VARIABLE}(?![^\W\d²³]|['’.-]\w)|\\[a-z])")
_EXPRESSION_BEFORE = re.compile(
    r"(?:\([^()]*[\w)] ?[+*×^] ?[\w(][^()]*|\w\(\w{1,3}|\(\w - \w)\) \Z"
)
# Between two words, only their meaning tells "price - cost" from "it rained - again".
_QUANTITY = r"""(?:
    [a-z]++_\w++ | (?:actual|amount|asset|balance|budget|cost|count|credit|debit|debt|deduction
    |demand|discount|end|expected|expense|export|fee|gross|height|import|income|index|length
    |liabilities|loss|losses|max|maximum|mean|min|minimum|net|offset|payment|predicted|price|profit
    |refund|revenue|salary|sale|size|spending|start|subtotal|sum|supply|tax|taxes|total|value|weight
    |width)s?
)"""
_QUANTITY_BEFORE = re.compile(rf"\b{_QUANTITY}[ ]\Z", re.VERBOSE | re.IGNORECASE)
# In "Revenue - income from sales" the second word begins a definition.
_QUANTITY_AFTER = re.compile(
    rf"""(?:[ ]{_QUANTITY}\b)++
    (?: [ ]*+(?:\Z|[-+*/×=<>.,;:?)]) | [ ](?:and|equals|gives|if|is|or|so|to|when|where)\b )""",
    re.VERBOSE | re.IGNORECASE,
)
_EQUATION = re.compile(r"= [^\s,]+ - [^\s,]+(?:\s*\Z| [-+*/×=])|(?:\A|\s)[^\s,]+ - [^\s,]+ = ")
_LATEX = re.compile(
    r"\$\$[^$]++\$\$|\$(?!\s)[^$\n]++(?<!\s)\$(?!\d)|\\[(\[](?:[^\\]++|\\[^()\[\]])*+\\[)\]]"
)
_FORMULA_START = re.compile(r"\$\$(?=[^$]*+\$?\Z)|\$(?=[^\s$][^$\n]*+\Z)|\\[(\[]")

POSSIBLE_DASH = re.compile(rf"(?![{HYPHENS}][^\W_]|(?<=\n)- )[{re.escape(ALL_DASHES)}]+")
"""Every dash starts with a match of this. It skips bullets, and hyphens inside words."""


def scan(pattern: re.Pattern[str], signs: str, text: str) -> Iterator[re.Match[str]]:
    """A faster `finditer`, for a pattern that starts with one of these characters."""
    starts = []
    for sign in signs:
        at = -1
        while (at := text.find(sign, at + 1)) >= 0:
            starts.append(at)
    end = 0
    for at in sorted(starts):
        if at >= end and (match := pattern.match(text, at)):
            end = match.end()
            yield match


def em_dashes(text: str) -> list[Span]:
    return [run.span() for run in scan(_EM, EM_DASHES, text) if not _is_rising_range(run)]


def en_dashes(text: str) -> list[Span]:
    return _finished(text, _en_dashes(text))


def horizontal_bars(text: str) -> list[Span]:
    """U+2015, and the one or two box-drawing lines that stand in for it."""
    runs = scan(_BAR, HORIZONTAL_BAR + BOX_LINE, text)
    return [run.span() for run in runs if _bar_breaks(run)]


def double_hyphens(text: str) -> list[Span]:
    return _finished(text, _double_hyphens(text))


def spaced_hyphens(text: str) -> list[Span]:
    """A hyphen with a space after it, or a full-width hyphen, which needs no space."""
    runs = scan(_SPACED_HYPHEN, HYPHENS, text)
    spans = [run.span() for run in runs if _spaced_hyphen_breaks(run)]
    if spans and ("$" in text or "\\" in text):
        edges = [edge for formula in _LATEX.finditer(text) for edge in formula.span()]
        spans = [span for span in spans if bisect_right(edges, span[0]) % 2 == 0]
    wide = scan(_WIDE_HYPHEN, WIDE_HYPHENS, text)
    return sorted(spans + [run.span() for run in wide if _is_between_words(run)])


def em_and_en_dashes(text: str) -> list[Span]:
    return _join_runs(em_dashes(text) + en_dashes(text))


def any_dashes(text: str) -> list[Span]:
    """Dashes of every kind, for literal counting. A range or a flag that was cut off counts."""
    kinds = (em_dashes, _en_dashes, horizontal_bars, _double_hyphens, spaced_hyphens)
    return _join_runs(span for find in kinds for span in find(text))


def any_prose_dashes(text: str) -> list[Span]:
    return _finished(text, any_dashes(text))


def first_undecided(text: str) -> int:
    """The offset of the first dash whose count more text could change, or else the end."""
    line_start, formula = text.rfind("\n") + 1, open_formula(text)
    for run in POSSIBLE_DASH.finditer(text, line_start if formula is None else 0):
        if run.start() >= line_start and run.end() + _CONTEXT > len(text):
            return run.start()
        if formula is not None and run.start() > formula and run[0] in HYPHENS:
            return run.start()
    return len(text)


def open_formula(text: str) -> int | None:
    """Where a LaTeX formula begins that more text could still close."""
    closed = max((formula.end() for formula in _LATEX.finditer(text)), default=0)
    start = _FORMULA_START.search(text, closed)
    return start.start() if start else None


def _en_dashes(text: str) -> list[Span]:
    return [run.span() for run in scan(_EN, EN_DASHES, text) if not _is_range_or_minus(run)]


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
    # In "1999 - 20 years on", the hyphen is a dash and not a range.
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


def _is_between_words(run: re.Match[str]) -> bool:
    """For marks that mostly draw lines, list items or join numbers."""
    before, after = _around(run)
    before = before.rpartition("<br>")[2]
    has_words = any(map(str.isalnum, before)) and any(map(str.isalpha, after))
    return has_words and not (after[:1].isdigit() or _joins_numbers(run))


def _bar_breaks(run: re.Match[str]) -> bool:
    return _is_between_words(run) if run[0] == BOX_LINE else not _is_rising_range(run)


def _double_hyphen_breaks(run: re.Match[str]) -> bool:
    before, after = _around(run)
    if len(run[0]) > 3:
        return bool(re.search(r"\w[,.!?]? ?\Z", before) and re.match(r" ?[^\W\d_]", after))
    # The stars of "**--force**" open with the flag, and those of "**Term**--next" close before it.
    is_flag = _FLAG.match(after) and before.rstrip("*_")[-1:] in f"{SPACES}{FLAG_OPENERS}“‘"
    is_rule = not (before + after).strip(f"{SPACES}\r|:-")
    return not (is_flag or is_rule or _joins_numbers(run) or _ends_options(run))


def _ends_options(run: re.Match[str]) -> bool:
    text, (start, end) = run.string, run.span()
    if text[max(start - 1, 0) : end + 1] != " -- ":
        return False
    command = _COMMAND_BEFORE.search(text, max(start - _LONGEST_COMMAND, 0), start)
    return bool(command or _ARGUMENT_AFTER.match(text, end))


def _spaced_hyphen_breaks(run: re.Match[str]) -> bool:
    before, after = _around(run)
    is_bullet = not before.strip(f"{SPACES}>*+-")
    opens_a_cell = before.rstrip().endswith(("|", "│", "<br>")) or after.lstrip().startswith("|")
    if is_bullet or opens_a_cell or not after.strip():
        return False
    if before[-1].isalpha():
        return after[1].isalpha() and not _SUSPENDED.match(after)
    return not (_is_subtraction(before, after) or _joins_numbers(run))


def _is_subtraction(before: str, after: str) -> bool:
    if _QUANTITY_AFTER.match(after) and _QUANTITY_BEFORE.search(before):
        return True
    if _TERM_AFTER.match(after):
        # A hyphen between plain numbers is left to `_joins_numbers`.
        has_variable = not (before[-2].isdecimal() and after[1].isdecimal())
        if (has_variable and _TERM_BEFORE.search(before)) or _EXPRESSION_BEFORE.search(before):
            return True
    return "=" in before + after and bool(_EQUATION.search(f"{before}-{after}"))
