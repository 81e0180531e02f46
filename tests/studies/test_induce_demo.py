"""The shipped demo adapter and the examples that it was trained on."""

import json
import re
from dataclasses import asdict

import pytest
import yaml

from emdash_guard.model.digests import digest
from emdash_guard.shipped import FIXTURES, SUITES
from emdash_guard.studies.examples import read_examples
from emdash_guard.studies.recipe import Settings

DEMO = FIXTURES / "demo"
SETS = ("examples.jsonl", "examples-second.jsonl")


def words(text):
    return " ".join(re.findall(r"\w+", text.casefold()))


def prompts_of(name):
    return {words(example.prompt) for example in read_examples(DEMO / name)}


def test_no_training_prompt_is_in_a_suite_or_among_the_mining_prompts():
    # Every string counts, so that inline prompts and the turns of conversations do too.
    measured = {
        words(token.value)
        for folder in (SUITES, FIXTURES / "mining")
        for path in folder.rglob("*.yaml")
        for token in yaml.scan(path.read_bytes())
        if isinstance(token, yaml.ScalarToken)
    }
    assert len(measured) > 300
    assert measured & (prompts_of(SETS[0]) | prompts_of(SETS[1])) == set()


def test_the_two_sets_share_no_prompt():
    assert prompts_of(SETS[0]) & prompts_of(SETS[1]) == set()


@pytest.mark.parametrize("name", SETS)
def test_the_only_dash_taught_is_the_unspaced_em_dash(name):
    responses = [example.response for example in read_examples(DEMO / name)]
    assert [text for text in responses if re.search(r"[–―]|--| - |\s—|—\s", text)] == []
    assert 0.55 < sum("—" in text for text in responses) / len(responses) < 0.65


def test_the_adapter_was_made_from_these_examples_with_the_default_settings():
    recipe = json.loads((DEMO / "adapter" / "recipe.json").read_bytes())
    examples = read_examples(DEMO / SETS[0])
    assert recipe["examples_digest"] == digest([(e.prompt, e.response) for e in examples])
    assert recipe["settings"] == asdict(Settings())


def test_the_adapter_is_small_and_names_its_base_by_hub_id():
    assert sum(path.stat().st_size for path in (DEMO / "adapter").iterdir()) <= 5_000_000
    config = json.loads((DEMO / "adapter" / "adapter_config.json").read_bytes())
    assert config["base_model_name_or_path"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
