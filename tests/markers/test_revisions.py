"""What users stored keeps its meaning when the library changes or grows."""

import json

import pytest

from emdash_guard.api import count, read_markers, run_suite
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.model.digests import digest

PLACES = [
    "quay",
    "reef",
    "net",
    "mast",
    "pier",
    "cove",
    "buoy",
    "keel",
    "wreck",
    "tide",
    "dock",
    "hull",
]


@pytest.fixture
def log(tmp_path):
    rows = [
        {"prompt": f"Describe a {a}.", "response": f"The {a} by the {b} is old, grey, and wet."}
        for a, b in zip(PLACES, reversed(PLACES), strict=True)
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(tmp_path / "log.jsonl")


def suite(path, marker, own=""):
    test = f"{{name: it, rate: {{marker: {marker}, max: 500}}}}"
    path.write_text(f"allow_answers: [alike]\nmarkers: {{{own}}}\ntests: [{test}]\n")
    return path


# The start of each marker's hash in the last release. A marker that is found by code had none.
RELEASED = {"stock_words": "3a2303bfe8", "opener": "3bf3057bf9", "closing_offer": "d80179ba5b"}


def test_only_the_revised_markers_have_new_fingerprints():
    for name, then in RELEASED.items():
        assert digest(BUILT_IN[name].fingerprint)[:10] != then
    assert digest(BUILT_IN["stock_phrases"].fingerprint)[:10] == "1d98bebfe3"
    assert BUILT_IN["not_x_but_y"].fingerprint is None


def test_a_baseline_counted_by_an_earlier_revision_is_not_compared(tmp_path, log):
    file, then = suite(tmp_path / "a.suite.yaml", "triad"), tmp_path / "then"
    run_suite(file, log, out=then)
    assert run_suite(file, log, baseline=then).passed
    record = then / "run.json"
    record.write_text(record.read_text().replace("triad 'revision 2'", "triad"))
    [result] = run_suite(file, log, baseline=then).results.values()
    assert not result.passed
    assert "marker (triad then; triad 'revision 2' now)" in result.baseline.obstacle


def test_a_users_marker_keeps_a_name_that_the_library_also_has(tmp_path, log):
    (suites := tmp_path / "suites").mkdir()
    suite(suites / "a.suite.yaml", "apology", "apology: {words: [grey]}")
    suite(suites / "b.suite.yaml", "apology")
    results = run_suite(suites, log, out=tmp_path / "run").results.values()
    assert [result.groups[0].marks for result in results] == [12, 0]
    saved = read_markers(tmp_path / "run/run.markers.yaml")
    assert count("I apologize. It is grey, so grey.", "apology", markers=saved) == 2
