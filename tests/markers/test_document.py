import json
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emdash_guard.errors import InputError
from emdash_guard.markers import sizes
from emdash_guard.markers import sizes as morphemes
from emdash_guard.markers.built_in import BUILT_IN, PUNCTUATION
from emdash_guard.markers.document import Document
from tests.support.study_data import recorded_rows, study_file

EM = {"em_dash": 1, "dash": 1, "any_dash": 1}
EN = {"en_dash": 1, "dash": 1, "any_dash": 1}
DOUBLE = {"double_hyphen": 1, "any_dash": 1}
SPACED = {"spaced_hyphen": 1, "any_dash": 1}
BAR = {"horizontal_bar": 1, "any_dash": 1}


def counts(text, counting="prose"):
    document = Document(text, counting)
    return {marker.name: n for marker in PUNCTUATION if (n := document.count(marker))}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rain—then sun", EM),
        ("他停下——然后", EM),
        ("wait\u2e3awhat", EM),
        ("I called 911 — 20 times", EM),
        ("In 1999—20 years on", EM),
        ("a &mdash; b", EM),
        ("a &#8212; b", EM),
        ("a &#151; b", EM),
        ("See https://example.org/a—it helps", EM),
        ("`a`—`b`", EM),
        ("one ` tick—only", EM),
        ("1. Item\n\n    still the item—yes", EM),
        ("```\ncode\n```\nprose—here", EM),
        ("yes – really", EN),
        ("it failed–badly", EN),
        ("In 2020 – 15 people came", EN),
        ("wait—–what", {**EM, "en_dash": 1}),
        ("The plan failed -- badly.", DOUBLE),
        ("failed--badly", DOUBLE),
        ("failed---badly", DOUBLE),
        ("The plan failed - badly.", SPACED),
        ("failed\u202f-\u202fbadly", SPACED),
        ("it rained \u2012 again", EN),
        ("it rained \u2500 again", BAR),
        ("他停下－然后", SPACED),
        ("it rained \u2011 again", SPACED),
        ("it rained- again", SPACED),
        ("it rained-----again", DOUBLE),
        ("**Rain**--again", {**DOUBLE, "bold": 1}),
        ("Plan B - 3 days", SPACED),
        ("rain (on Monday) - 3 days", SPACED),
        ("only $5 - a bargain, not $9", SPACED),
        ("rain &amp;amp;#8212; again", EM),
        (r'It said {"a" "rain\u2014again"}', EM),
        ("use **--quiet**", {"bold": 1}),
        ("待って――", BAR),
        ("他停下──然后", BAR),
        ("Note: this; that", {"colon": 1, "semicolon": 1}),
        ("注意：甲；乙", {"colon": 1, "semicolon": 1}),
        ("Step 1: go", {"colon": 1}),
        ("- a\n  * b\n+ c\n• d\n> - e\n1. f", {"bullet": 5}),
        ("- **Term** — text", {**EM, "bullet": 1, "bold": 1}),
        ("# One\n\ntext\n### Two\n#hashtag", {"heading": 2}),
        ("Intro\n---\ntext", {"heading": 1}),
        ("これは**「重要」**です", {"bold": 1}),
        ("**Note:**text", {"bold": 1, "colon": 1}),
        ("**a *b* c** and __d__ and ***e***", {"bold": 3}),
    ],
)
def test_prose_counts(text, expected):
    assert counts(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "low\u2011cost 5\u202fkm, well-known, コーヒー, 〜, −5",
        "1990–1995, 1990 – 1995, 1990—1995, 10--20, 9am - 5pm, $5–$10, 10%–20%, 1990–present",
        "Monday–Friday at –5°C",
        "x - y and n - 1 and 5 - 3",
        "use --force, or a --> b <!-- c -->",
        "run `git checkout -- f` or ``a ` — b``",
        "```py\nx = 'a—b'; y: int\n# no\n- no",
        "- ```\n  a—b\n  ```",
        "````\n```\na—b\n```\n````",
        "~~~\r\na—b\r\n~~~\r\n",
        "Code\n\n    a—b; c\n    d: e",
        "| a | b |\n|---|:--:|\n| - | -- |",
        "One.\n\n---\n\n* * *\n\n" + "-" * 40 + "\n\n———\n",
        "A sentence ends.\n---\nNext",
        "---\ntitle: a—b\n---\nText",
        "├── src\n└── tests",
        "https://example.org:8080/a--b?x=1&copy=2 at 10:30, 3:1",
        "[text](docs/a--b.md) &amp; std::vector :)",
        "2 ** 3 ** 4",
        r"$p - q = 7$, \(\alpha - AB\), $$" + "\nrate - cost\n$$",
        "(p + q) - r, f(t) - g(t), 2x - 3, x² - 1, $20 - $5, 4 - (n + 1)",
        "profit = revenue - cost",
        "pre- and post-war, two- or three-way, Ein- und Ausgang, a B- grade",
        "-----BEGIN KEY-----\n+----+----+\nxn--bcher.example, _--all_, “--3way”",
        "555\u20120100, 03－1234, －5度\n－ item\n─ item",
    ],
)
def test_prose_counts_nothing(text):
    assert counts(text) == {}


def test_literal_counts_code_points_everywhere():
    found = counts("甲——乙 `a—b` 1990–1995 10:30", "literal")
    assert found == {"em_dash": 3, "en_dash": 1, "dash": 4, "any_dash": 2, "colon": 1}


def test_spans_point_into_the_original_text():
    text = "```\nx—y\n```\n`c` a &mdash; b https://e.org 甲——乙"
    assert [text[a:b] for a, b in Document(text).spans(BUILT_IN["em_dash"])] == ["&mdash;", "——"]


@pytest.mark.parametrize(
    ("text", "prose", "literal"),
    [
        ("a—b", 2, 1),
        ("a — b", 2, 3),
        ("a--b", 2, 1),
        ("low\u2011cost 5\u202fkm", 3, 3),
        ("# It's\n- well-known", 2, 4),
        ("猫が好き。", 4, 1),
        ("run `a b c` now", 2, 5),
    ],
)
def test_words(text, prose, literal):
    assert Document(text).size("words") == prose
    assert Document(text, "literal").size("words") == literal


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("a1_.-|—“é猫 \n\x1c\xa0\ufdd0"))
def test_the_quick_count_of_words_is_the_patterns(text):
    assert sizes.count_words(text) == len(sizes.WORD.findall(text.replace("--", " ")))


def test_code_is_out_of_the_denominator():
    assert Document("ab `code` c&amp;d").size("chars") == len("ab  c&d")
    assert Document("```\nonly code\n```\n").size("chars") == 0
    assert Document("ab `code`", "literal").size("chars") == 9


LETTER = "The rain stopped—at last. We walked home, slowly."


@pytest.mark.parametrize(
    "text",
    [
        *(f"Here:\n\n```{label}\n{LETTER}\n```" for label in ("", "Markdown", "text", "story")),
        f"~~~email\nSubject: Rain\n\nDear {{name}},\n\n{LETTER}\n\nBest,\nSam",
        f"````md\n# Rain\n\n{LETTER}\n\n```py\nx = 1  # one—two\n```\n````",
        f"1. Try:\n   ```\n   {LETTER}\n   ```",
        f"```{LETTER}```",
        "```\nthe rain comes down—\nand we go home\n```",
        "```\n雨が止んだ——やっと。\n```",
        f"Dear Sam,\n\n\t{LETTER}\n\n\tYours",
        f"    {LETTER}\r\n",
        json.dumps({"n": 1, "a—b": [{"reply": f'"Oh."\n{LETTER}'}]}, indent=4),
        json.dumps(LETTER),
        json.dumps({"reply": LETTER})[:-9],
        f"```json\n{json.dumps({'run': 'git checkout -- f', 'reply': LETTER})}\n```",
    ],
)
def test_prose_that_is_set_as_code_counts(text):
    document = Document(text)
    [(start, end)] = document.spans(BUILT_IN["any_dash"])
    assert text[start:end] in ("—", "——", r"\u2014")
    assert document.size("words") > 3


@pytest.mark.parametrize(
    "code",
    [
        f'```python\n"""\n{LETTER}\n"""\n```',
        f'```\ndef walk(to):\n    """{LETTER}"""\n    return to\n```',
        f"```\n# {LETTER}\nmake clean\nmake all  # slow — be patient.\n```",
        "```\ngit checkout -- file\n```",
        "```\nSELECT name, price - cost\nFROM sales; -- all of it.\n```",
        "```text\n09:00:01 INFO - server started.\n```",
        "```\nsrc\n├── a — the first part.\n└── b — the rest.\n```",
        "```mermaid\ngraph TD\nA -- yes --> B\n```",
        '```json\n{"range": "a - b", "ok": true}\n```',
        f"    x = 1\n\n    # {LETTER}\n    print(x)",
    ],
)
def test_real_code_stays_out(code):
    document = Document(f"Run this\n\n{code}")
    assert (counts(document.text), document.size("words")) == ({}, 2)
    assert document.left_out == len("".join(code.split()))


def test_a_json_answer_is_measured_by_its_strings():
    document = Document(json.dumps({"a_long_key": f"{LETTER}\n- 😀", "score": 12345}))
    assert document.size("chars") == len(f"{LETTER}\n- 😀")
    assert counts(document.text) == {**EM, "bullet": 1}


@pytest.mark.parametrize(
    "padding",
    [" ", "\n", "\u3000", "\u200b", "&nbsp;", ".", "\n.", "_ ", "<pad>", "[PAD] ", "<br />"],
)
@pytest.mark.parametrize("unit", ["chars", "words"])
def test_padding_does_not_dilute_a_rate(padding, unit):
    size = Document(LETTER).size(unit)
    assert Document(LETTER + padding * 900).size(unit) == size
    assert abs(Document(LETTER.replace(" We", padding * 900 + " We")).size(unit) - size) <= 1
    assert Document(LETTER + padding * 900, "literal").size("chars") > 900


def test_morphemes():
    assert "unidic-lite" in morphemes.require_analyser()
    assert Document("猫が　好き。`code`\0\ud800").size("morphemes") == 4
    assert Document("猫が好き。" * 5000).size("morphemes") == 20_000


def test_missing_analyser_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "fugashi", None)
    morphemes._tagger.cache_clear()
    with pytest.raises(InputError, match=r"pip install 'emdash-guard\[ja\]'"):
        morphemes.require_analyser()


LITERAL = {
    "em_dash": "—",
    "en_dash": "–",
    "dash": "[—–]",
    "colon": "[:：]",
    "semicolon": "[;；]",
    "bullet": r"^\s*[-*•]",
    "heading": r"^#{1,6}\s",
    "bold": r"\*\*[^*]+\*\*",
}


def test_literal_counting_is_a_plain_search_of_the_whole_text():
    texts = [row["response"] for row in recorded_rows("smollm3-3b_reasoning-off.jsonl")]
    texts.append("# 題：一；二\n\n • 1–2——3\n**a\nb**\n```\n-x; y: 1\n####### z\n```")
    seen = set()
    for text in texts:
        document = Document(text, "literal")
        assert (document.size("chars"), document.size("words")) == (len(text), len(text.split()))
        expected = {name: len(re.findall(f"(?m){p}", text)) for name, p in LITERAL.items()}
        assert {name: document.count(BUILT_IN[name]) for name in LITERAL} == expected
        seen.update(name for name, count in expected.items() if count)
    assert seen == set(LITERAL)


@pytest.mark.parametrize(
    "name", ["stylometry_base_vs_instruct.json", "stylometry_tulu3_base_sft_dpo.json"]
)
def test_literal_counting_gives_the_studys_counts_for_every_record(name):
    data = json.loads(study_file(name).read_bytes())
    renamed = {"dash_total": "dash", "markdown_heading": "heading"}
    for record in data["results"] if isinstance(data, dict) else data:
        document, theirs = Document(record["text"], "literal"), record["counts"]
        assert document.size("chars") == theirs.pop("chars")
        assert document.size("words") == theirs.pop("tokens_approx")
        assert {key: document.count(BUILT_IN[renamed.get(key, key)]) for key in theirs} == theirs


PIECES = [
    *"—–―─-*_`#|:;>[]()\n\r\t 1aZ。猫\0\ufdd0\ufdd1²",
    *["--", " - ", "**", "```", "\n\n", "    ", "&mdash;", "&#0;", "&#1;", "http://a", "1990"],
    *['{"a": "', '"}', "\\u2014", "\\", "```md\n", "So be it.", "<p>", "－", "$"],
    *[
        "</p>",
        "<b>",
        "<style>",
        "```html\n",
        "```latex\n",
        "```yaml\n",
        "a: ",
        "<html><",
        "</html>",
    ],
]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(PIECES), max_size=30).map("".join) | st.text(),
    st.sampled_from(["prose", "literal"]),
)
def test_spans_are_ordered_and_inside_any_text(text, counting):
    document = Document(text, counting)
    assert 0 <= document.size("words") <= document.size("chars") <= len(text)
    assert document.has_words == (document.size("words") > 0)
    for marker in BUILT_IN.values():
        spans = document.spans(marker)
        edges = [0, *(edge for span in spans for edge in span), len(text)]
        assert edges == sorted(edges)
        assert all(start < end for start, end in spans)
        assert len(spans) == document.count(marker)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([p for p in PIECES if "`" not in p]), max_size=20).map("".join))
def test_nothing_in_a_fence_of_code_counts(code):
    assert counts(f"a—b\n```c\n{code}\n```\n") == EM
