"""The reports of a user's own suite, on recorded responses."""

import re
from datetime import UTC, datetime
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.gate.run_folder import Run, read_run
from emdash_guard.report.html import render_page
from emdash_guard.report.markdown import escaped, render_markdown
from emdash_guard.report.run.folder import write_run
from emdash_guard.report.run.page import run_page
from tests.support.browser import dom_of
from tests.support.gate_runs import CLEAN, DASHED, prompts, recording, results, suite

SCRIPT = "<script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"
HOSTILE = f"Look—now—here: {SCRIPT} | [a](b) **b** \x1b[2J {{{{ 7*7 }}}}"
LOUD, QUIET = prompts(12, "Shout"), prompts(12, "Explain")
TOLD = {
    "No <u>dashes</u>.": CLEAN,
    "I like the em dash.": f"So—{DASHED}",
    "I like the em dash (—).": DASHED,
    "I like the colon.": CLEAN,
}
TESTS = """
tests:
  - {name: "<i>all</i> | of it", rate: {max: 0.1}}
  - {name: edge, cliff: {high: loud, low: "<u>quiet", min_ratio: 3}}
  - {name: ban, tags: loud, compliance: {instruction: No <u>dashes</u>., min_reduction: 50%}}
  - {name: named, tags: loud, compliance: {instruction: I like the em dash., max_rise: 3}}
  - {name: shown, tags: loud, compliance: {instruction: I like the em dash (—)., max_rise: 3}}
  - {name: other, tags: loud, compliance: {instruction: I like the colon., max_rise: 3}}
"""


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.inside = [], [], {}
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data
        if self.tags and self.get_starttag_text().startswith(f"<{self.tags[-1]}"):
            self.inside.setdefault(len(self.tags), (self.tags[-1], data))

    def first_texts(self, tag):
        return [text for name, text in self.inside.values() if name == tag]


def as_run(listed, **changes):
    fields = {
        "started": datetime(2030, 1, 2, tzinfo=UTC),
        "model": f"</title>{SCRIPT}",
        "backend": {"backend": "recorded"},
        "quick": False,
        "passed": all(result.passed for result in listed),
        "generated": 0,
        "reused": 0,
        "results": {result.test: result for result in listed},
        "errors": {},
    }
    return Run(**fields | changes)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    listed = [{"prompt": p, "category": "loud"} for p in LOUD]
    listed += [{"prompt": p, "category": "<u>quiet"} for p in QUIET]
    answers = dict.fromkeys(LOUD, DASHED) | dict.fromkeys(QUIET, CLEAN) | {LOUD[0]: HOSTILE}
    answers |= {f"{p}\n\n{told}": answer for p in LOUD for told, answer in TOLD.items()}
    return results(suite(folder, listed, TESTS), recording(folder, answers))


def test_sections_follow_the_verdicts_and_appear_only_with_their_data(found):
    page = Parsed(render_page(run_page(as_run(found))))
    assert page.first_texts("h2") == [
        "What failed",
        "Verdicts",
        "Responses",
        "Rates against bounds",
        "Rates by category",
        "Effect of each instruction",
        "Effect of mentioning a mark",
        "Evidence",
    ]
    for words in ("FAIL: 1 failed", "by category", "colon named"):
        assert words in page.text
    assert set(page.first_texts("mark")) == {"—"}
    alone = Parsed(render_page(run_page(as_run(found[2:3]))))
    assert alone.first_texts("h2") == [
        "Verdicts",
        "Responses",
        "Effect of each instruction",
        "Evidence",
    ]


def test_the_page_loads_nothing_and_holds_text_as_text(found):
    html = render_page(run_page(as_run(found)))
    page = Parsed(html)
    assert not {"script", "img", "link", "i", "u"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    assert "url(" not in html
    assert HOSTILE.replace("\x1b", "\\x1b") in page.text


def test_a_script_in_a_response_stays_text_in_a_browser(found, tmp_path):
    # Without the content policy, so that the escaping alone is on trial. The control must run.
    html = re.sub("<meta http-equiv[^>]*>", "", render_page(run_page(as_run(found))))
    control = "<script>document.body.append(['control', 'ran'].join(' '))</script></body>"
    (tmp_path / "page.html").write_text(html.replace("</body>", control), encoding="utf-8")
    page = Parsed(dom_of(tmp_path / "page.html", tmp_path / "profile"))
    assert "control ran" in page.text
    assert page.first_texts("title")[0] == run_page(as_run(found)).title
    assert (page.tags.count("script"), page.tags.count("img")) == (1, 0)
    assert f"here: {SCRIPT}" in page.text


def test_the_markdown_renders_as_tables_and_text(found):
    run = as_run(found, errors={"a|b": "down\n# now"})
    page = Parsed(MarkdownIt().enable("table").render(render_markdown(run_page(run))))
    assert not {"script", "img", "a", "i", "u", "h1"} & set(page.tags)
    assert {"<i>all</i> | of it[greedy]", "a|b", "down # now"} <= set(page.first_texts("td"))


@pytest.mark.parametrize("text", ["_a_ *b* `c` em_dash", "![a](b) &amp; \\", "- ~~a~~ <!-- b"])
def test_escaped_markdown_renders_as_it_was_typed(text):
    page = Parsed(MarkdownIt().enable("strikethrough").render(escaped(text)))
    assert (page.tags, page.text.strip()) == (["p"], text)


def test_a_run_that_failed_elsewhere_or_has_no_verdict_is_not_shown_as_a_pass(found):
    for run in (as_run(found[1:], passed=False), as_run([], passed=False, errors={"a": "down"})):
        assert "**FAIL: " in render_markdown(run_page(run))
        assert '<p class="headline bad">FAIL' in render_page(run_page(run))


def test_half_a_character_in_a_response_is_stored_with_its_marks_in_place(tmp_path):
    path = suite(tmp_path, ["Hi"], "tests: [{name: a, rate: {max: 500}}]")
    run = as_run(results(path, recording(tmp_path, {"Hi": "Odd \ud83d half—here"})))
    write_run(tmp_path, run)
    assert "Odd ? half<mark>—</mark>here" in render_page(run_page(read_run(tmp_path)))


def test_the_command_rebuilds_both_from_the_stored_run(found, tmp_path):
    run = as_run(found)
    write_run(tmp_path, run)
    (tmp_path / "old.json").write_bytes((tmp_path / "run.json").read_bytes())
    assert (
        CliRunner().invoke(app, ["report", str(tmp_path), str(tmp_path / "old.json")]).exit_code
        == 0
    )
    for stem in ("report", "old.report"):
        html, markdown = ((tmp_path / f"{stem}.{e}").read_text("utf-8") for e in ("html", "md"))
        assert tuple(text.rpartition("<!-- checksum")[0].strip() for text in (html, markdown)) == (
            render_page(run_page(run)),
            render_markdown(run_page(run)).strip(),
        )
