import textwrap

import pytest

from emdash_guard.errors import InputError
from emdash_guard.gate.cases import load_suite
from emdash_guard.records.prompts import Message

HEAD = """\
prompts:
  - {prompt: One, tags: [punchy], pair: a}
  - {prompt: Two, tags: [plain], pair: a}
  - {prompt: Three, category: Law}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "x.suite.yaml"
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return load_suite(path)

    return load


@pytest.mark.parametrize(
    ("keys", "line", "advice"),
    [
        ("rate: {mx: 1}", 7, "Did you mean 'max'"),
        ("rates: {max: 1}", 7, "Did you mean 'rate'"),
        ("rate: {marker: emdash, max: 1}", 7, "Did you mean 'em_dash'"),
        ("rate: {per: word, max: 1}", 7, "Did you mean 'words'"),
        ("rate: {marker: em_dash}", 7, "Add `max:`"),
        ("rate: {min: 0}", 7, "could never fail"),
        ("rate: {max: 1}\n    where: {lang: en}", 8, "needs a file in `prompts:`"),
        ("share: {max: 100%}", 7, "could never fail. Lower `max`"),
        ("compliance: {instruction: Stop., max_share: 100%}", 7, "could never fail"),
        ("cliff: {order: [punchy, plain], min_agreement: 0}", 7, "could never fail"),
        ("dial: {marker: bold, circuit: demo, max: 1}", 7, "reads em_dash, not bold"),
        ("rate: {max: 1}\n    reasoning_effort: [default, hihg]", 8, "Did you mean 'high'"),
        ("rate: {max: 1}\n    format: raw\n    reasoning_effort: low", 8, "chat template"),
        ("rate: {min: 2, max: 1}", 7, "Swap them"),
        ("rate: {max: .nan}", 7, "max"),
        ("rate: {max: true}", 7, "number"),
        ("rate: {max: -1}", 7, "0"),
        ("rate:", 6, "is empty"),
        ("share: {max: 5}", 7, "like 5% or 0.05"),
        ("share: {max: 500%}", 7, "like 5% or 0.05"),
        ("share: {max: five}", 7, "like 5% or 0.05"),
        ("max_tokens: 9", 6, "asserts nothing"),
        ("rate: {max: 1}\n    share: {max: 1%}", 6, "Split rate and share"),
        ("rate: {max: 1}\n    tags: punchi", 8, "Did you mean 'punchy'"),
        ("rate: {max: 1}\n    exclude_tags: [punchy, plain, law]", 8, "no prompt is left"),
        ("rate: {max: 1}\n    prompts: []", 8, "prompts"),
        ("rate: {max: 1}\n    prompts: nowhere.yaml", 8, "nowhere.yaml"),
        ("rate: {max: 1}\n    format: raw\n    system: Hi", 8, "needs the chat template"),
        ("rate: {max: 1}\n    decoding: {a: {temperature: 0, samples: 4}}", 8, "same text"),
        ("rate: {max: 1}\n    decoding: {a: {top_p: 0.5}}", 8, "temperature"),
        ("rate: {max: 1}\n  - name: it\n    rate: {max: 2}", 8, "Rename one"),
        ("cliff: {high: punchy, min_ratio: 2}", 7, "Add `low:`"),
        ("cliff: {high: punchy, low: plain}", 7, "no bound"),
        ("cliff: {high: punchy, low: law, min_ratio: 2}", 7, "pair 'a' has no 'law' prompt"),
        ("cliff: {high: punchy, low: punchy, min_ratio: 2}", 7, "is both"),
        ("cliff: {silent: [laws], max_silent: 1}", 7, "Did you mean 'law'"),
        ("compliance: {instruction: Stop.}", 7, "could never fail"),
    ],
)
def test_a_mistake_gets_file_line_and_fix(load, keys, line, advice):
    with pytest.raises(InputError) as caught:
        load(f"{HEAD}tests:\n  - name: it\n    {keys}\n")
    assert f"x.suite.yaml:{line}: " in str(caught.value)
    assert advice in str(caught.value)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "empty"),
        (HEAD, "tests"),
        (HEAD + "tests: []", "tests"),
        ("tests: [{name: it, rate: {max: 1}}]", "has no prompts"),
        (HEAD + "version: 2\ntests: [{name: it, rate: {max: 1}}]", "Upgrade emdash-guard"),
        (HEAD + "markers: {x: {pattern: '('}}\ntests: [{name: it, rate: {max: 1}}]", ":5: "),
        (HEAD + "markers: a.yaml\ntests: [{name: it, rate: {max: 1}}]", "markers_file: a.yaml"),
        (HEAD + "markers: {colon: {words: a}}\ntests: [{name: it, rate: {max: 1}}]", "built-in"),
    ],
)
def test_a_suite_that_could_show_nothing_is_refused(load, text, advice):
    with pytest.raises(InputError, match=advice):
        load(text)


def test_tests_inherit_settings_and_may_replace_them(load):
    cases = load(f"""\
{HEAD}max_tokens: 50
tags: [punchy, LAW]
decoding: {{greedy: {{temperature: 0}}, warm: {{temperature: 1, top_k: 20}}}}
tests:
  - {{name: a, rate: {{max: 1e-3}}}}
  - name: b
    rate: {{max: 1}}
    max_tokens: 9
    tags: plain
    decoding: {{x: {{temperature: 2, samples: 3}}}}
""")
    assert [
        (c.name, c.test.max_tokens, c.decoding.rounds, [p.text for p in c.groups[0].prompts])
        for c in cases
    ] == [
        ("a[greedy]", 50, [1], ["One", "Three"]),
        ("a[warm]", 50, [1, 2, 4, 8, 16], ["One", "Three"]),
        ("b[x]", 9, [3], ["Two"]),
    ]


def test_the_request_carries_every_setting(load):
    [case] = load("""\
        prompts:
          - messages:
              - {role: user, content: Hi}
              - {role: assistant, content: Yo}
              - {role: user, content: More}
        system: Be kind.
        template_args: {enable_thinking: true}
        reasoning_effort: high
        reasoning_tokens: 77
        seed: 5
        tests: [{name: a, compliance: {instruction: No dashes., max_share: 1%}}]
    """)
    [group] = case.groups
    request = case.request(group, group.prompts[0], 3)
    assert request.messages == (
        Message("system", "Be kind."),
        Message("user", "Hi"),
        Message("assistant", "Yo"),
        Message("user", "More\n\nNo dashes."),
    )
    assert request.template_args == {"enable_thinking": True}
    assert (request.reasoning_effort, request.reasoning_tokens) == ("high", 77)
    assert (request.seed, request.sample) == (5, 3)


def test_a_dial_may_be_held_above_zero(load):
    [case] = load(f"{HEAD}tests: [{{name: it, dial: {{min: 0, circuit: demo}}}}]")
    assert case.test.dial.min == 0


def test_each_reasoning_mode_is_an_item_but_raw_text_has_one(load):
    tests = "[{name: a, rate: {max: 1}}, {name: b, rate: {max: 1}, format: raw}]"
    cases = load(f"{HEAD}reasoning_effort: [default, none]\ntests: {tests}")
    assert [(case.name, case.effort) for case in cases] == [
        ("a[greedy-default]", "default"),
        ("a[greedy-none]", "none"),
        ("b[greedy]", None),
    ]
