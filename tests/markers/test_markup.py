"""Prose that is delivered in HTML, XML, LaTeX or YAML."""

import json

import pytest

from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.markers.prose import REMOVED

SENTENCE = "Your parcel left today—expect it soon."
PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
    <style>
        :root { --ink: #222; }

        p { width: calc(100% - 2em); }
    </style>
    <script>let left = total - used; // not shown — ever.</script>
</head>
<body>
    <!-- The header — keep it short. -->
    <h1 title="a — b">Good news</h1>

    <p style="color: red; margin: 0" onclick="go(x => x - y)">
        Your <b>parcel</b> left today&mdash;expect
        it soon.
    </p>
    <pre><code>git checkout -- file</code></pre>
    <select><option>-- Choose one --</option></select>
</body>
</html>"""


def fenced(label, body):
    return f"```{label}\n{body}\n```"


def read(text):
    return " ".join(Document(text).prose.text.replace(REMOVED, "").split())


@pytest.mark.parametrize(
    "text",
    [
        *(fenced(label, PAGE) for label in ("html", "HTML", "html+jinja", "", "text")),
        PAGE,
        f"```html\n{PAGE.removesuffix('</html>')}<script>\nlet a = b - c; // cut — off.",
        fenced("json", json.dumps({"id": "a - b", "body": PAGE})),
    ],
)
def test_a_page_is_read_as_a_browser_shows_it(text):
    assert read(text) == f"Good news {SENTENCE}"
    document = Document(text)
    assert [text[a:b] for a, b in document.spans(BUILT_IN["any_dash"])] == ["&mdash;"]


@pytest.mark.parametrize(
    "text",
    [
        f'<div style="margin: 0; padding: 0"><p>{SENTENCE}</p></div>',
        f"<script>run()</script><img src=x><style>p {{}}</style><p>{SENTENCE}</p>",
        f"<answer>\n{SENTENCE}\n</answer>",
        f"<div>\n\n    <p>{SENTENCE}</p>\n</div>",
        json.dumps({"body": f'<p class="x">{SENTENCE}</p>'}).replace("/", "\\/"),
        fenced("html", f"<pre>{SENTENCE}</pre>"),
        fenced("", "Your <b>parcel</b> left today—expect it soon."),
        fenced("xml", f"<item><id>a - b</id><note><![CDATA[{SENTENCE}]]></note></item>"),
        fenced("jinja", f"{{% if sent %}}\n{SENTENCE} {{{{ a - b }}}}\n{{% endif %}}"),
        fenced("yaml", f"# Sent — daily.\nid: a - b\nbody: >-\n  {SENTENCE}\nrun: make"),
        fenced("yaml", f"mail:\n  kind: note\n  lines:\n    - {SENTENCE}"),
        fenced(
            "latex",
            "\\documentclass[a4paper]{letter}\n% A draft — not final.\n\\begin{document}\n"
            "Your \\emph{parcel} left today—expect it soon. $a - b$\n"
            "\\begin{equation}\nprice - cost\n\\end{equation}\n\\end{document}",
        ),
        fenced("restructuredtext", SENTENCE),
    ],
)
def test_only_the_prose_in_markup_is_counted_and_measured(text):
    assert read(text) == SENTENCE
    assert Document(text).count(BUILT_IN["any_dash"]) == 1
    assert Document(text).size("words") == Document(SENTENCE).size("words")


@pytest.mark.parametrize(
    "text",
    [
        fenced("html", '<form>\n<input name="q">\n<button>Send</button>\n</form>'),
        fenced("html", "<script>\n// It waits — then runs.\nrun();\n</script>"),
        fenced("xml", "<!-- Pinned — do not move. -->\n<arg>git checkout -- file</arg>"),
        fenced("jsx", f"<p>{SENTENCE}</p>"),
        fenced("", f"function Note() {{\n  return (\n    <p>{SENTENCE}</p>\n  );\n}}"),
        fenced("python", f'body = "<p>{SENTENCE}</p>"'),
        fenced("latex", "\\text{profit} = price - cost."),
        fenced("yaml", 'steps:\n  - run: |\n      make all\n      echo "All done — bye."'),
    ],
)
def test_code_in_or_around_markup_is_not_prose(text):
    assert read(text) == ""


def test_tags_hide_no_opener_and_no_closing_offer():
    document = Document(fenced("html", "<p>Great question!</p>\n<p>I hope this helps!</p>"))
    assert [document.count(BUILT_IN[name]) for name in ("opener", "closing_offer")] == [1, 1]


def test_prose_about_tags_is_kept():
    text = "A <script> tag runs—at once. End it with `</script>`, and use <style> for looks."
    assert "tag runs—at once. End it with , and use for looks." in read(text)
