import pytest

from emdash_guard.errors import InputError
from emdash_guard.markers import user_patterns
from emdash_guard.markers.definition import custom_marker
from emdash_guard.markers.document import Document


def found(text, **how):
    return [text[a:b] for a, b in Document(text).spans(custom_marker("mine", **how))]


@pytest.mark.parametrize(
    ("words", "text", "expected"),
    [
        (["delve"], "Delve, delves, `delve`, _DELVE_, undelve", ["Delve", "DELVE"]),
        (["it's worth"], "It’s\nworth it, it's worthy", ["It’s\nworth"]),
        (["a", "a lot"], "a lot", ["a lot"]),
        (["重要", "AI"], "これは重要なAIです。RAIN", ["重要", "AI"]),
        (["C++", "a.b"], "C++ axb", ["C++"]),
        (["game-changer"], "a game\u2011changer", ["game\u2011changer"]),
        (["caf"], "café", []),
    ],
)
def test_words(words, text, expected):
    assert found(text, words=words) == expected


def test_pattern():
    assert found("Not X but Y\nNot so", pattern=r"^Not \p{Lu}") == ["Not X"]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({}, "exactly one"),
        ({"words": ["a"], "pattern": "a"}, "exactly one"),
        ({"words": ["a", " "]}, "blank word"),
        ({"words": ["a" * 60_000]}, "over 50,000"),
        ({"pattern": "("}, "not valid"),
        ({"pattern": "(" * 499 + ")" * 499}, "not valid|empty string"),
        ({"pattern": "a*"}, "empty string"),
        ({"pattern": r"\b"}, "empty string"),
        ({"pattern": "a" * 1001}, "over 1,000"),
        ({"pattern": "((a{999}){999}){999}"}, "multiply"),
    ],
)
def test_refused(how, message):
    with pytest.raises(InputError, match=message):
        custom_marker("mine", **how)


def test_runaway_pattern_is_stopped(monkeypatch):
    marker = custom_marker("mine", pattern="(a|aa)+$")
    monkeypatch.setattr(user_patterns, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(InputError, match="'mine' took over"):
        Document("a" * 200 + "!").count(marker)


def test_markers_of_one_name_are_not_confused():
    document = Document("a a b")
    assert [document.count(custom_marker("mine", words=[word])) for word in "ab"] == [2, 1]
