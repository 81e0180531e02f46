import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emdash_guard.config.markers import markers_yaml, read_markers, read_word_list
from emdash_guard.errors import InputError
from emdash_guard.markers.built_in import BUILT_IN, with_built_in
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import custom_marker

TEAM = r"""
version: 1
markers:
  jargon:
    description: Words that the house style avoids
    words: circle back
    words_file: lists/jargon.txt
    inflect: true
    substitutes: [sign_off, colon]
  sign_off:
    pattern: ['(?i)hope this helps', 'Cheers\b']
    at: ending
    substitutes: jargon
  opener: {words: howdy}
"""


def save(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")
    return path


@pytest.fixture
def team(tmp_path):
    save(tmp_path / "lists/jargon.txt", "leverage\n")
    return save(tmp_path / "team.yaml", TEAM)


def test_a_markers_file_is_read(team):
    markers = with_built_in(read_markers(team))
    document = Document("Howdy. We leveraged it, and circled back. Cheers, hope this helps.")
    assert [document.count(markers[name]) for name in ("jargon", "sign_off", "opener")] == [2, 1, 1]
    assert [one.name for one in markers["jargon"].substitutes] == ["sign_off", "colon"]


def test_a_written_file_needs_no_other(team, tmp_path):
    markers = read_markers(team)
    text = markers_yaml([markers["jargon"], *BUILT_IN.values()], "Top", {"jargon": "a\nb: \x1b"})
    copy = save(tmp_path / "run/markers.yaml", text)
    again = read_markers(copy)
    assert {name: one.fingerprint for name, one in again.items()} == {
        name: markers[name].fingerprint for name in ("jargon", "sign_off")
    }
    assert again["jargon"].description == markers["jargon"].description
    assert text.startswith("# Top\nversion: 1\nmarkers:\n  # a\n  # b:\n  jargon:\n")
    assert list(read_markers(team, copy)) == list(markers)
    assert read_markers(save(copy, markers_yaml(BUILT_IN.values()))) == {}


ODD = st.sampled_from(["null", "tRue", "1e3", r"\u2014", "a #b", "a: b", "- a", "<<", "a\u2028b"])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(ODD | st.text().filter(str.strip), min_size=1, max_size=3), st.text())
def test_any_word_comes_back_from_a_written_file(tmp_path_factory, words, comment):
    marker = custom_marker("words:a,b", words=words, pattern=r"it's\s#1")
    path = save(tmp_path_factory.getbasetemp() / "m.yaml", markers_yaml([marker], comment))
    assert read_markers(path)[marker.name].fingerprint == marker.fingerprint


def test_a_written_pattern_keeps_its_backslashes_as_typed():
    text = markers_yaml([custom_marker("tag", words=["no", "so be it"], pattern=r"#\w+")])
    assert text.endswith(
        """  tag:\n    words:\n    - "no"\n    - so be it\n    pattern: '#\\w+'\n"""
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "markers:\n  a:\n    words:\n    - b\n    - 7",
            r"m.yaml:5: markers.a.words\[1\]: expected",
        ),
        ("version: 2\nmarkers: {}", r"m.yaml:1: .*Upgrade"),
        ("markers:\n  bold: {words: a}", r"m.yaml:2: 'bold' is a built-in"),
        ("markers:\n  a: {}", r"m.yaml:2: .*needs 'words'"),
        ("markers:\n  a:\n    patterns: [a]", r"m.yaml:3: .*Did you mean 'pattern'"),
        ("markers:\n  a:\n    words: a\n    at: end", r"m.yaml:4: .*Did you mean 'ending'"),
        ("markers:\n  a:\n    words: a\n    substitutes: colons", r"m.yaml:4: .*mean 'colon'"),
        ("markers:\n  a:\n    words_file: no.txt", r"m.yaml:3: .*no.txt: no such file"),
        ("markers:\n  a: {pattern: a, inflect: true}", r"m.yaml:2: `inflect` applies to words"),
        ("markers:\n  opener: {words: hi}", r"m.yaml:2: .*defined differently"),
    ],
)
def test_a_mistake_is_given_its_line(team, text, message):
    with pytest.raises(InputError, match=message):
        read_markers(team, save(team.with_name("m.yaml"), text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("w.txt", "\ufeff# Ours\r\n\r\n synergy \r\nthat said, no\r\nsynergy"),
        ("w.md", "# Ours\n- synergy\n2. that said, no\n"),
        ("w.txt", '"synergy",\n"that said, no",\n'),
        ("w.csv", 'synergy\n"that said, no"\n'),
        ("w.csv", 'synergy, "that said, no"\n'),
        ("w.csv", 'synergy\n"that said,\nno"\n'),
        ("w.CSV", "House list;;\n;;\nrank;Phrase;why\n1;synergy;vague\n2;that said, no;filler\n"),
        ("w.tsv", "synergy\t1,204\nthat said, no\t0.5\n"),
        ("w.json", '["synergy", "that said, no"]'),
        ("w.yaml", "- synergy\n- that said, no\n"),
    ],
)
def test_word_lists_as_people_save_them(tmp_path, name, text):
    assert read_word_list(save(tmp_path / name, text)) == ["synergy", "that said, no"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("w.txt", "# none\n", "no word"),
        ("w.txt", "synergy, leverage", "w.txt:1: .*more than one entry"),
        ("w.txt", "synergy\nleverage, pivot, unpack", "w.txt:2: .*more than one entry"),
        ("w.txt", "synergy\t12\n", "more than one entry"),
        ("w.csv", "synergy,vague\nleverage,use\n", "several columns"),
        ("w.csv", '"synergy\nleverage\n', "not valid CSV"),
        ("w.json", '{"synergy": 1}', "expected a list"),
    ],
)
def test_an_unclear_word_list_is_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_word_list(save(tmp_path / name, text))
