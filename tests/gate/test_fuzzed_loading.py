"""A suite with one part replaced either loads, or gives a message that names the file."""

import copy

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from emdash_guard.errors import EmdashError
from emdash_guard.gate.cases import load_suite
from emdash_guard.gate.schema import Suite, SuiteTest

CIRCUIT = "{format: 1, model: m, neurons: [{layer: 0, index: 0, at_mark: 1, at_contrast: 0}]}"
PROMPTS = [
    {"prompt": "One", "tags": ["punchy"], "pair": "a", "category": "x"},
    {"messages": [{"role": "user", "content": "Two"}], "tags": ["plain"], "pair": "a"},
]
SUITE = {
    "prompts": PROMPTS,
    "markers": {"own": {"words": ["delve"]}, "other": {"pattern": "a+"}},
    "decoding": {"sampled": {"temperature": 0.7, "samples": 2, "max_samples": 4}},
    "tests": [
        {"name": "a", "rate": {"marker": "own", "max": 1}},
        {"name": "b", "share": {"max": "5%"}, "template_args": {"x": 1}},
        {"name": "c", "cliff": {"high": "punchy", "low": "plain", "min_ratio": 2}},
        {"name": "d", "cliff": {"order": [["punchy"], "plain"], "min_agreement": 0.7}},
        {"name": "e", "compliance": {"instruction": "No.", "max_rise": 2}},
        {"name": "f", "dial": {"circuit": "circuit.yaml", "max": 1}},
    ],
}
KEYS = st.sampled_from(sorted({*Suite.model_fields, *SuiteTest.model_fields, "max", "min"}))
ODD = ["", ".", "\0", "~nobody/x", "x" * 300, "(", "nan%", "1e999", "punchy", "raw", 10**400]
SCALARS = st.sampled_from(ODD) | st.none() | st.booleans() | st.integers() | st.floats()
VALUES = st.recursive(
    SCALARS | st.text(max_size=5) | st.dates(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS | SCALARS, inner, max_size=2),
    max_leaves=3,
)


def places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from ((node, key), *places(node[key]))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_change_loads_or_is_explained(tmp_path_factory, data):
    folder, suite = tmp_path_factory.getbasetemp(), copy.deepcopy(SUITE)
    (folder / "circuit.yaml").write_text(CIRCUIT)
    spots = list(places(suite))
    parent, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    if isinstance(parent, dict):
        key = data.draw(st.just(key) | KEYS)
    parent[key] = data.draw(VALUES)
    path = folder / "fuzzed.suite.yaml"
    path.write_text(yaml.safe_dump(suite, sort_keys=False), "utf-8")
    assert outcome(path) == "loaded" or path.name in outcome(path)


def test_the_unchanged_suite_loads(tmp_path):
    (tmp_path / "circuit.yaml").write_text(CIRCUIT)
    (tmp_path / "a.suite.yaml").write_text(yaml.safe_dump(SUITE))
    assert outcome(tmp_path / "a.suite.yaml") == "loaded"


def test_a_file_name_with_a_nul_is_explained(tmp_path):
    (tmp_path / "a.suite.yaml").write_text(yaml.safe_dump(SUITE | {"prompts": "data\0.txt"}))
    assert "is not a file name" in outcome(tmp_path / "a.suite.yaml")


def outcome(path):
    try:
        return "loaded" if load_suite(path) else "no tests"
    except EmdashError as error:
        return str(error)
