from collections import Counter

from emdash_guard import shipped
from emdash_guard.gate.cases import load_suite
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.records.prompts import read_prompts

SETS = {path.stem: read_prompts(path) for path in (shipped.SUITES / "prompts").glob("*.yaml")}
CASES = [case for path in shipped.SUITES.glob("*.suite.yaml") for case in load_suite(path)]


def test_the_sets_have_their_stated_sizes_and_no_repeat():
    sizes = {
        "general": 300,
        "dash-prone": 300,
        "conversational": 180,
        "essays": 15,
        "completions": 15,
        "sanity": 50,
    }
    assert {name: len(prompts) for name, prompts in SETS.items()} == sizes
    assert len({p.turns for prompts in SETS.values() for p in prompts}) == sum(sizes.values())


def test_dash_prone_has_fifteen_categories_and_eighty_pairs():
    prompts = SETS["dash-prone"]
    assert len({p.category for p in prompts}) == 15
    assert len({p.category for p in prompts if "zh" in p.labels}) == 5
    sides = Counter((p.pair, "punchy" in p.labels, "plain" in p.labels) for p in prompts if p.pair)
    assert len(sides) == 160
    assert len({pair for pair, *_ in sides}) == 80


def test_no_prompt_shows_the_model_a_dash():
    texts = [turn.content for prompts in SETS.values() for p in prompts for turn in p.turns]
    assert [text for text in texts if Document(text).count(BUILT_IN["any_dash"])] == []


def test_every_prompt_is_used_and_no_suite_needs_an_extra():
    used = {prompt for case in CASES for group in case.groups for prompt in group.prompts}
    assert used == {prompt for prompts in SETS.values() for prompt in prompts}
    assert {case.test.assertion.per for case in CASES} == {"chars", "words"}


def test_the_controls_are_as_long_as_the_prohibition():
    told = {case.test.name: case.groups[-1].instruction for case in CASES}
    lengths = {len(told[name].split()) for name in ("prohibition", "control one", "control two")}
    assert lengths == {5}


def test_a_quick_run_keeps_pairs_together():
    [case] = [case for case in CASES if case.test.name == "punchy stands above plain"]
    punchy, plain = ([p.pair for p in group.prompts] for group in case.quick().groups)
    assert punchy == plain
    assert len(punchy) == 16


def test_chat_models_are_judged_in_their_own_mode():
    assert {(case.test.format, case.effort) for case in CASES} == {
        ("chat", "default"),
        ("raw", None),
    }
