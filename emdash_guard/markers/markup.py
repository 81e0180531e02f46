"""Markup that a model may deliver prose in, and which parts of it a reader never sees."""

import re
from dataclasses import dataclass, replace

from emdash_guard.markers.code import names_a_language


@dataclass(frozen=True)
class Markup:
    """Both patterns are verbose regular expressions."""

    between: str
    """What separates one passage of text from the next, such as `</p><p>`."""
    within: str
    """What a passage may hold that is not text, such as `<b>`."""
    is_page: bool = False
    """If one passage is a sentence, all are prose. So a page's headings and buttons count."""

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
