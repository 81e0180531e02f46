"""The suite that `discover` writes: a test that each habit fails, and the sanity test."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from emdash_guard.analysis.discover.habits import Habit
from emdash_guard.analysis.discover.known import MIN_RATIO_TO_BASE_MODELS
from emdash_guard.analysis.discover.sampling import Questions
from emdash_guard.config.markers import markers_yaml, yaml_comment, yaml_text
from emdash_guard.markers.marker import Marker


def bound(habit: Habit) -> dict[str, Any]:
    """An assertion whose limit is a third of the way from the comparison's figure to the model's.

    So the model fails it, and one that writes like the comparison passes.
    """
    figure, usual = habit.figures
    usual_part = usual / figure
    if habit.includes:  # It may be listed for some of its wording, and be usual as a whole.
        usual_part = min(usual_part, 1 / MIN_RATIO_TO_BASE_MODELS)
    kept = usual_part + (1 - usual_part) / 3
    if habit.is_at_an_end:
        limit = _rounded(100 * (habit.responses.share or 0) * kept)
        return {"share": {"marker": habit.marker.name, "max": f"{limit:g}%"}}
    limit = _rounded(habit.responses.rate * kept)
    return {"rate": {"marker": habit.marker.name, "per": "words", "max": limit}}


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def suite_yaml(
    tested: Sequence[tuple[Habit, str]], questions: Questions | None, header: str
) -> str:
    """A suite that needs no other file. Each habit comes with a comment for its test.

    With no `questions`, it has no prompts and no sanity test, and so judges a file of responses.
    """
    tests = [(habit.marker, bound(habit), comment) for habit, comment in tested]
    if questions is None:
        return suite_text(tests, {}, None, header)
    return suite_text(tests, questions.settings(), questions.sanity_test(), header)


def suite_text(
    tests: Sequence[tuple[Marker, dict[str, Any], str]],
    settings: Mapping[str, Any],
    sanity: dict[str, Any] | None,
    header: str,
) -> str:
    """Each test is a marker, an assertion about it and a comment. The prompts are written last."""
    prompts = {key: value for key, value in settings.items() if key == "prompts"}
    others = {key: value for key, value in settings.items() if key != "prompts"}
    items = [
        yaml_comment(comment) + _item({"name": marker.name} | assertion)
        for marker, assertion, comment in tests
    ]
    if sanity:
        why = "A broken model has no bad habits, so it would pass every test above."
        items.append(yaml_comment(why) + _item(sanity))
    top = markers_yaml([marker for marker, *_ in tests], header).removesuffix("markers: {}\n")
    body = textwrap.indent("\n".join(items), "  ")
    return f"{top}{_keys(others)}\ntests:\n{body}\n{_keys(prompts)}".rstrip()


def _keys(data: dict[str, Any]) -> str:
    """YAML with one line for each key, and for each item of a list."""
    lines = []
    for key, value in data.items():
        if isinstance(value, list):
            lines += [f"{key}:\n", *(f"  - {yaml_text(item, one_line=True)}" for item in value)]
        elif isinstance(value, dict):
            lines.append(f"{key}: {yaml_text(value, one_line=True)}")
        else:
            lines.append(yaml_text({key: value}))
    return "".join(lines)


def _item(data: dict[str, Any]) -> str:
    return "- " + textwrap.indent(_keys(data), "  ").lstrip()
