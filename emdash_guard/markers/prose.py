"""The prose of an answer: what is left without code, markup, URLs, rules and tables."""

import html
import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

# Telling real code from prose that is formatted as code: fenced, indented or in a JSON string.

_MARKDOWN_LABELS = ("markdown", "md")

# Pygments has a lexer for each of these, and none is a programming language.
_TEXT_LABELS = (
    *("text", "raw", "email", "eml", "mime", "irc", "rst", "rest", "restructuredtext"),
    *("org", "orgmode", "org-mode", "bbcode", "mediawiki", "wikitext", "typst"),
)
_MOST_CODE_LINES = 0.25
_SIGN_OF_CODE = re.compile(
    r"""
      [{}\\\u2502-\u257f] | [^\W_]_[^\W_] | \w\((?!e?s\)) | \w\[\D | = | :: | [<-]> | </ | && | \|\|
    | "{3} | '{3} | \s--\w | [a-z]{2}\.[a-z]{2,}[(.]\w | [)\]]; | ;\s(?:--|//) | \d:\d\d:\d\d
    | ^\s*(?: [$%@] \s?[a-zA-Z./] | \#[!a-z] | // | /\* | >>> | --\s | [a-z]+:(?!\S) )
    """,
    re.VERBOSE,
)
_NOT_A_SIGN = re.compile(r"`[^`]*+`|https?://\S++|\{\{?[\w ]++\}\}?")
_SIGN_OF_A_SENTENCE = re.compile(
    r"""
      [^\W\d_] [)*_"'”’»]{0,3} (?: [.!?…।؟](?![^\s.!?"'”’»)*_]) | \s?[—–―] | --[a-z]+\s )
    | [。！？、，]
    | (?: [ ][a-z]++,? ){10}  # a sentence that was cut off
    """,
    re.VERBOSE,
)
_TWO_WORDS = re.compile(r"[^\W\d_][,;]?\s[^\W\d_]|[^\W\x00-\u0dff]{2}|[a-z]{2}—[a-z]{2}")

# The last string may be open, in an answer that was cut off.
JSON_STRING = re.compile(r'"(?P<text>(?:[^"\\]++|\\.)*+)(?:"(?P<key>\s*+:)?|\\?\Z)', re.DOTALL)
_JSON = re.compile(
    rf"\s*+[\[{{](?:[\s\[\]{{}},.]++|{JSON_STRING.pattern}|-?\d[\d.eE+-]*+|true|false|null)*+",
    re.DOTALL,
)


def is_json(text: str) -> bool:
    """Whether this is an object or a list, or several, or the start of one."""
    return _JSON.fullmatch(text) is not None


def names_a_language(label: str) -> bool:
    """Whether a fence's label says what it holds, as `python` does and `text` does not."""
    return bool(label) and label in _languages()


def is_prose(block: str, label: str = "") -> bool:
    """Whether a block has sentences, and few lines that look like code. `label` is its fence's."""
    if names_a_language(label):
        return label in _MARKDOWN_LABELS
    lines = [line for line in _NOT_A_SIGN.sub("x", block).split("\n") if line.strip()]
    plain = [line for line in lines if not _SIGN_OF_CODE.search(line)]
    # A paragraph is one long line, and may well hold one such sign.
    paragraphs = [line for line in lines if _is_paragraph_with_a_sign(line)]
    if len(lines) - len(plain) - len(paragraphs) > _MOST_CODE_LINES * len(lines):
        return False
    # What follows a '#' may be a heading or a comment, so it shows nothing.
    text = "\n".join(line.partition("# ")[0] for line in plain + paragraphs)
    return bool(_SIGN_OF_A_SENTENCE.search(text) and _TWO_WORDS.search(text))


def _is_paragraph_with_a_sign(line: str) -> bool:
    return 0 < len(_SIGN_OF_CODE.findall(line)) <= len(line.split()) // 25


@cache
def _languages() -> frozenset[str]:
    from pygments.lexers import get_all_lexers

    names = {name for _, aliases, _, _ in get_all_lexers(plugins=False) for name in aliases}
    return frozenset(names - set(_TEXT_LABELS))


# Markup that a model may deliver prose in, and which parts of it a reader never sees.


@dataclass(frozen=True)
class Markup:
    """Both patterns are verbose regular expressions."""

    between: str
    """What separates one passage of text from the next, such as `</p><p>`."""
    within: str
    """What a passage may hold that is not text, such as `<b>`."""
    is_page: bool = False
    """Whether all passages are prose if one is a sentence, so that headings and buttons count."""

    def passages(self, text: str, start: int, end: int) -> list[tuple[int, int]]:
        """The stretches of text, without the whitespace around them."""
        gaps = re.compile(rf"{self.between} | \n[ \t\r]*+\n", re.VERBOSE).finditer(text, start, end)
        edges = [start, *(edge for gap in gaps for edge in gap.span()), end]
        spans = []
        for left, right in zip(edges[::2], edges[1::2], strict=True):
            if stretch := text[left:right].lstrip():
                left = right - len(stretch)
                spans.append((left, left + len(stretch.rstrip())))
        return spans


_ATTRIBUTES = r"""
    (?: \s++ [!-.0-;?-~]++ (?: \s*+=\s*+ (?: \\?"[^"]*+" | '[^']*+' | [^\s<>]++ ) )? ){0,50}+
    \s*+ /?>
"""
_INLINE_TAG = "(?i:a|abbr|b|cite|del|em|emphasis|font|i|ins|mark|q|s|small|span|strong|su[bp]|u)"
_INLINE_CODE = "(?i:code|kbd|samp|var)"
_NOT_A_MENTION = r"(?! [ ][a-z]++[ ,.] | [,.] )"  # as in "the <script> tag"
TAGS = Markup(
    between=rf"""
        <!-- (?s:(?!<!--).)*? --> | <!\[CDATA\[ | \]\]> | <[!?][a-zA-Z][^<>]*+>
      | <(?P<hidden>(?i:script|style|svg|math|select|mj-style|mj-attributes)) {_ATTRIBUTES}
        {_NOT_A_MENTION} (?s:(?!<(?P=hidden)\b).)*? <\\?/(?P=hidden)>
      | <(?i:script|style) {_ATTRIBUTES} \r?\n (?s:.*+)  # an answer that was cut off
      | <pre {_ATTRIBUTES} (?= \s*+<code | [^<]*?[={{$] ) (?s:(?!<pre\b).)*? </pre>
      | <(?:\\?/)?+ (?!(?:{_INLINE_TAG}|{_INLINE_CODE})[\s>]) [a-zA-Z][\w:.-]*+ {_ATTRIBUTES}
      | \{{% [^%]*+ %\}} | \{{\{{[\#/][^{{}}]*+\}}\}}  # a template's logic
    """,
    within=rf"""
        <(?P<coded>{_INLINE_CODE}) {_ATTRIBUTES} {_NOT_A_MENTION}
        (?s:(?!<(?P=coded)\b).)*? <\\?/(?P=coded)>
      | <(?:\\?/)?+ {_INLINE_TAG} {_ATTRIBUTES} | \{{\{{ [^{{}}]*+ \}}\}}
    """,
)
"""HTML, XML and the templates that are built on them."""
HTML = replace(TAGS, is_page=True)

_ARGUMENTS = r"(?: \[[^\[\]\n]*+\] | \{ (?: [^{}]++ | \{[^{}]*+\} )*+ \} )*+"
_LATEX = Markup(
    between=rf"""
        \\begin\{{(?P<hidden>(?:equation|align|gather|multline|verbatim|lstlisting|minted
                              |tikzpicture|algorithmic)\*?)\}}
        (?s:.*?) (?: \\end\{{(?P=hidden)\}} | \Z )
      | \\(?:begin|end) {_ARGUMENTS} | \\item\b | (?<!\\)%.*+
    """,
    within=rf"""
        \$\$[^$]*+\$\$ | \$[^$]*+\$ | \\[(\[] (?:[^\\]++|\\[^()\[\]])*+ \\[)\]]
      | \\(?:text(?:bf|it|sc)|emph|underline|(?:sub)*section|chapter|paragraph|title|caption
            |footnote|opening|closing)\*?\{{
      | \\[a-zA-Z]++\*? {_ARGUMENTS} | \\. | [{{}}`&]
    """,
)
_YAML = Markup(
    # A value that opens in lower case is a name or a command, so it goes with its key.
    between=r"""
        (?m:^) (?P<indent>[ ]*+) (?:-[ ])*+ [a-z_][\w.-]*+: (?!\S) [ ]*+ (?:[|>][+-]?\s++)?
        (?: ["']?[a-z] .*+ (?: \n(?P=indent)[ ]++ (?![\w.-]++:\s) [^\s-] .*+ )*+ )?
      | (?m:^) [ ]*+ -[ ] (?:["']?[a-z].*+)? | (?m:^)--- | (?<!\S)\#.*+
    """,
    within=r"\{\{ [^{}]*+ \}\}",
)

_BY_LABEL = {
    **dict.fromkeys(("html", "htm", "xhtml", "mjml"), HTML),
    **dict.fromkeys(("xml", "ssml", "jinja", "jinja2", "django", "liquid", "twig"), TAGS),
    **dict.fromkeys(("handlebars", "hbs", "mustache"), TAGS),
    **dict.fromkeys(("latex", "tex"), _LATEX),
    **dict.fromkeys(("yaml", "yml"), _YAML),
}
_OPENS_WITH_A_TAG = re.compile(r"\s*+<(?:!|\?xml|[a-zA-Z][\w:-]*+[\s>])")
_HTML_TAG = re.compile(r"<(?:html|body|div|p|h[1-6]|li|td)[\s>]", re.IGNORECASE)


def markup_of(block: str, label: str) -> Markup | None:
    """The markup that a fence's label names. If it names none, the block may open with a tag."""
    if markup := _BY_LABEL.get(label.partition("+")[0]):
        return markup
    if _OPENS_WITH_A_TAG.match(block) and "</" in block and not names_a_language(label):
        return HTML if _HTML_TAG.search(block) else TAGS
    return None


# Removing all that is not prose from an answer, while keeping track of offsets.

Span = tuple[int, int]
_Edit = tuple[int, int, str]

# Unicode noncharacters stand where something was removed, so that its neighbours stay apart.
REMOVED = "\ufdd0"
RULE = "\ufdd1"
LIST_ITEM = re.compile(r"\s*+(?:[-*+•]|\d{1,9}[.)])\s")

_NEXT_PASSAGE = "\n\n"
_DEEPEST_FENCE = 2
_MAY_HAVE_BLOCKS = re.compile(r"\n(?: {4}|\t|[ >]*+(?:[-*_=—―─] ?){3}|<[!hH])")
_HTML_PAGE = re.compile(r"(?is)<(?:!doctype html|html)[^<>]*+>\s*+<.*?(?:</html>|\Z)")
_FRONT_MATTER = re.compile(r"---\r?\n[a-z_]+:.*+\n(?:(?:[\w-]+:| |- ).*+\n)*+---(?=\r?\n|\Z)")
_FENCE = re.compile(
    r"[ \t>]*+(?:(?:[-*+]|\d{1,9}[.)]) ++)?(`{3,}+(?!.*`)|~{3,}+(?!.*~))\s*+([\w+#-]*+)"
)
_INDENTED = re.compile(r"(?:(?:\n[ \t\r]*+(?=\n))*+\n(?: {4}|\t).*+)*+")
_RULE = re.compile(r"[\s>]*+([-*_=—―─])(?: *+\1){2,}+\s*+")
_TABLE_SEPARATOR = re.compile(r"(?=.*\|)(?=.*-)[\s>|:+-]++")
_INLINE_PARTS = r"""
  (?=[`hfmw(&\\]) (?:  # one test rules out most places
      (?<!`) (?P<ticks>`{1,3}+) (?!`) (?P<code> .+? ) (?<!`) (?P=ticks) (?!`)
    | (?:https?://|ftp://|mailto:|www\.) [!#-'*-;=?-Z_a-z~]+ (?<![.,:;!?*'])  # URL
    | (?<=\]) \( [^\s()]++ \)                                             # link target
    | (?P<entity> &(?:amp;){0,3} \#?[0-9A-Za-z]{1,32}; )
    | (?P<escape> (?:\\{1,2}u[dD][89abAB][0-9a-fA-F]{2})? \\{1,2}u[0-9a-fA-F]{4} %s )
  )
"""
_JSON_ESCAPE = r'| \\["\\/bfnrt]'
_FOR_MARKUP = {"between": _NEXT_PASSAGE, "within": REMOVED, "wrap": "\n"}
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
            if replacement in (REMOVED, RULE, _NEXT_PASSAGE):
                self.left_out += sum(map(len, source[start:end].split()))
            self._shifts.append(self._shifts[-1] + end - start - len(replacement))
            self._ends.append(end - self._shifts[-1])
        self.text = "".join([*pieces, source[at:]])

    def source_offset(self, offset: int) -> int:
        """Where an offset in `text` lies in the source."""
        return offset + self._shifts[bisect_right(self._ends, offset) - 1]


def _edits(text: str) -> Iterator[_Edit]:
    if '"' in text and is_json(text) and (strings := _json_strings(text, 0, len(text))):
        return _keeping(text, (0, len(text)), strings, in_json=True)
    if any(sign in text for sign in ("```", "~~~", "|")) or _MAY_HAVE_BLOCKS.search("\n" + text):
        return _markdown_edits(text, 0, len(text), depth=0)
    return _inline_edits(text, 0, len(text))


def _inline_edits(
    text: str, start: int, end: int, markup: Markup | None = None, *, in_json: bool = False
) -> Iterator[_Edit]:
    stretch = text[start:end]
    markup = markup or _tags_in(stretch)
    if not (markup or any(sign in stretch for sign in _INLINE_SIGNS)):
        return
    for match in _inline_parts(markup, in_json).finditer(stretch):
        left, right = start + match.start(), start + match.end()
        if match.lastgroup in _FOR_MARKUP:
            yield left, right, _FOR_MARKUP[match.lastgroup]
        elif match["ticks"] == "```" and not in_json and is_prose(match["code"]):  # a fence
            yield from ((left, left + 3, REMOVED), (right - 3, right, REMOVED))
        elif len(replacement := _decoded(match)) <= 2:  # an unknown entity stays longer
            yield left, right, replacement or REMOVED


def _tags_in(text: str) -> Markup | None:
    """Without a closing tag, `<name>` is more likely a placeholder than markup."""
    return TAGS if "</" in text or "<\\/" in text else None


@cache
def _inline_parts(markup: Markup | None, in_json: bool) -> re.Pattern[str]:
    parts = _INLINE_PARTS % (_JSON_ESCAPE * in_json)
    if markup:
        # Not `++`: Python 3.11's `re` raises an error on groups inside a possessive repeat.
        between = rf"(?P<between> (?: (?:{markup.between}) \s*+ )+ )"
        parts = rf"{between} | (?P<within>{markup.within}) | (?P<wrap>\n[ \t]++) | {parts}"
    return re.compile(parts, re.VERBOSE)


def _decoded(match: re.Match[str]) -> str:
    """The text that an entity or an escape stands for, even if escaped twice. Otherwise empty."""
    if entity := match["entity"]:
        return html.unescape(re.sub("&(?:amp;)+(?=.)", "&", entity))
    if escape := match["escape"]:
        return str(json.loads('"' + escape.replace("\\\\u", "\\u") + '"'))
    return ""


def _json_strings(text: str, start: int, end: int) -> list[Span]:
    """The spans of the JSON strings that are values, and not keys."""
    strings = JSON_STRING.finditer(text, start, end)
    return [string.span("text") for string in strings if string["text"] and not string["key"]]


def _keeping(
    text: str,
    whole: Span,
    passages: list[Span],
    markup: Markup | None = None,
    *,
    in_json: bool = False,
) -> Iterator[_Edit]:
    """Leave only these passages of the whole, each as a paragraph."""
    start, end = whole
    at = start
    for left, right in passages:
        yield at, left, REMOVED if at == start else _NEXT_PASSAGE
        yield from _inline_edits(text, left, right, markup, in_json=in_json)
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
    """The start, end and edits of each block that is not ordinary text, such as code or a rule."""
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
        edits: list[_Edit] = []
        if marked := _marked_block(text, at, end, limit, depth):
            end, edits = marked
        elif LIST_ITEM.match(line):
            in_list = True
        elif line.startswith(("    ", "\t")) and after_blank and not in_list and at >= prose_until:
            block_end = _indented_end(text, end, limit)
            if is_prose(_without_tags(text[at:block_end])):
                prose_until = block_end
            else:
                end = block_end
                edits = _code_edits(text, (at, end), (at, end), "", _DEEPEST_FENCE)
        elif after_blank and not line[0].isspace():
            in_list = False
        if edits:
            yield at, end, edits
        after_blank, at = False, _line_end(text, end, limit) + 1


def _marked_block(
    text: str, at: int, end: int, limit: int, depth: int
) -> tuple[int, list[_Edit]] | None:
    """The end and the edits of the fence, web page, rule or table separator that a line opens."""
    line = text[at:end]
    if fence := _FENCE.match(line):
        body, end = _fence_end(text, end, limit, fence[1])
        return end, _code_edits(text, (at, end), body, fence[2].lower(), depth)
    if page := _HTML_PAGE.match(text, at, limit):
        return page.end(), list(
            _keeping(text, page.span(), HTML.passages(text, *page.span()), HTML)
        )
    if _RULE.fullmatch(line):
        return end, [(at, end, RULE)]
    if "|" in line and _TABLE_SEPARATOR.fullmatch(line):
        return end, [(at, end, REMOVED)]
    return None


def _code_edits(text: str, whole: Span, body: Span, label: str, depth: int) -> list[_Edit]:
    """The edits that remove a block of code, and keep any prose in it."""
    code = text[slice(*body)]
    if is_json(code):
        strings = _json_strings(text, *body)
        kept = [span for span in strings if is_prose(_as_read(text[slice(*span)], in_json=True))]
        return list(_keeping(text, whole, kept, in_json=True))
    if markup := markup_of(code, label):
        passages = markup.passages(text, *body)
        kept = [span for span in passages if is_prose(_as_read(text[slice(*span)], markup))]
        return list(_keeping(text, whole, passages if kept and markup.is_page else kept, markup))
    if depth >= _DEEPEST_FENCE or not code or not is_prose(_without_tags(code), label):
        return [(*whole, REMOVED)]
    closing = [(body[1], whole[1], REMOVED)] if body[1] < whole[1] else []
    return [(whole[0], body[0] - 1, REMOVED), *_markdown_edits(text, *body, depth + 1), *closing]


def _as_read(passage: str, markup: Markup | None = None, *, in_json: bool = False) -> str:
    """The passage with no markup or escapes, which `is_prose` would take for signs of code."""

    def plain(match: re.Match[str]) -> str:
        if match.lastgroup in _FOR_MARKUP:
            return _FOR_MARKUP[match.lastgroup].replace(REMOVED, "")
        return _decoded(match) or "x"

    return _inline_parts(markup or _tags_in(passage), in_json).sub(plain, passage)


def _without_tags(block: str) -> str:
    return _as_read(block) if _tags_in(block) else block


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
