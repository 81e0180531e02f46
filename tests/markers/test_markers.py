import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from emdash_guard.errors import InputError
from emdash_guard.markers import marker as patterns
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import custom_marker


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
        ({}, "needs .words"),
        ({"words": ["a", " "]}, "blank word"),
        ({"words": ["a" * 600_000]}, "over 500,000"),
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
    monkeypatch.setattr(patterns, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(InputError, match="'mine' took over"):
        Document("a" * 200 + "!").count(marker)


def test_markers_of_one_name_are_not_confused():
    document = Document("a a b")
    assert [document.count(custom_marker("mine", words=[word])) for word in "ab"] == [2, 1]


@pytest.mark.parametrize(
    ("word", "forms", "others"),
    [
        ("delve", "delve delves delved Delving", "delver"),
        ("tapestry", "tapestry tapestries", "tapestr"),
        ("hop", "hops hopped hopping", "hoped hoping hopes"),
        ("unravel", "unravels unraveled unravelling", "ravel"),
        ("echo", "echoes echoed echoing", "echolalia"),
        ("vie", "vies vied vying", "view"),
    ],
)
def test_inflections(word, forms, others):
    assert found(f"{forms} {others}", words=[word], inflect=True) == forms.split()


def test_a_phrase_bends_at_either_end():
    text = "Delving into game-changers"
    assert len(found(text, words=["delve into", "game-changer"], inflect=True)) == 2


def test_marks_are_counted_under_the_entry_that_they_are_a_form_of():
    marker = custom_marker("mine", words=["Delve", "it's key", "delved"], pattern="!", inflect=True)
    document = Document("It’s\nkey to delve! He delves, `delves`, and delved.")
    assert document.count_by_word(marker) == {"Delve": 2, "it's key": 1, "delved": 1}
    assert document.count(marker) == 5


def test_text_that_matches_in_two_ways_is_one_mark():
    how = {"words": ["worth", "noting"], "pattern": [r"worth \w+ing", r"\d+"]}
    assert found("worth noting 12, worth it", **how) == ["worth noting", "12", "worth"]


@pytest.mark.parametrize(
    ("at", "text", "expected"),
    [
        ("opening", "\n**Sure**, sure. Sure.", ["Sure"]),
        ("opening", "It costs 1.5 coins, sure.", ["sure"]),
        ("opening", "“No.” Sure.", []),
        ("opening", "Well! Here it is.", ["Well! Here"]),
        ("ending", "Sure. One. Two.", []),
        ("ending", "One. Two. Are you sure? Bye!\n\n", ["sure"]),
        ("ending", "One.\n\nTo be sure, I can:\n- Go on.\n- Stop.\n- Wait.", ["sure"]),
        ("ending", "はい。sure。一。二。", []),
    ],
)
def test_a_marker_tied_to_an_edge(at, text, expected):
    assert found(text, words=["sure"], pattern=r"^Well! Here", at=at) == expected


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({"words": ["bye"], "at": "ending"}, True),
        ({"pattern": r"(bye\Z)"}, True),
        ({"pattern": r"bye\.$|ciao"}, True),
        ({"pattern": r"5\$"}, False),
        ({"pattern": r"hi$", "at": "opening"}, False),
        ({"words": ["bye"]}, False),
    ],
)
def test_whether_a_cut_would_hide_the_marker(how, expected):
    assert custom_marker("mine", **how).at_ending == expected


def test_a_plain_definition_has_the_fingerprint_that_older_baselines_hold():
    assert custom_marker("mine", words=["b", "A"]).fingerprint == ["A", "b"]
    assert custom_marker("mine", pattern=["a+"]).fingerprint == "a+"
    assert BUILT_IN["em_dash"].fingerprint is None
    changes = [{}, {"inflect": True}, {"at": "ending"}, {"at": "opening"}, {"pattern": "b"}]
    assert len({str(custom_marker("m", words=["a"], **how).fingerprint) for how in changes}) == 5


def test_no_marker_is_its_own_substitute():
    def names(marker):
        return [substitute.name for substitute in marker.substitutes]

    assert names(BUILT_IN["any_dash"]) == ["colon", "semicolon"]
    assert {"em_dash", "en_dash"}.isdisjoint(names(BUILT_IN["dash"]))
    assert names(BUILT_IN["em_dash"])[:2] == ["en_dash", "double_hyphen"]
    assert names(BUILT_IN["bold"]) == names(custom_marker("mine", words=["a"])) == []


LETTERS = st.sampled_from([*"abAé _-’'.重\n\u0301", "ि", "क"])


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(LETTERS, max_size=3).map("".join).filter(str.strip), min_size=1, max_size=5),
    st.lists(LETTERS, max_size=25).map("".join),
)
def test_a_word_list_matches_as_its_plain_pattern_does(words, text):
    letter = r"[^\W_\p{Han}]"
    edge = f"(?:(?<!{letter})|(?!{letter}))"
    split = sorted((word.split() for word in words), key=lambda parts: -len(" ".join(parts)))
    choices = "|".join(r"\s+".join(map(regex.escape, parts)) for parts in split)
    plain = f"(?i){edge}(?:{regex.sub('''['’]''', '''['’]''', choices)}){edge}"
    expected = [match.span() for match in regex.finditer(plain, text)]
    assert custom_marker("mine", words=words).in_prose(text) == expected
