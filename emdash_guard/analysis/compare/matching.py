"""Choosing which sides to set against each other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product

from emdash_guard.analysis.compare.observations import Cells, Observation
from emdash_guard.analysis.compare.result import Role
from emdash_guard.analysis.compare.settings import Setting, differences


@dataclass(frozen=True)
class Cell:
    stage: str
    language: str
    setting: Setting
    observations: Sequence[Observation] = field(compare=False)

    @property
    def format(self) -> str | None:
        return dict(self.setting).get("format")


Match = tuple[Cell, Cell]


@dataclass
class Plan:
    matches: dict[Match, Role] = field(default_factory=dict)
    controls: dict[Match, tuple[Match, Match]] = field(default_factory=dict)
    """For a step that also changes format: the step with both raw, and the format alone."""
    unmatched: list[Cell] = field(default_factory=list)


def plan_matches(stages: Mapping[str, Cells]) -> Plan:
    """Each stage against the next, in each language, under each setting that both have."""
    cells = [
        Cell(stage, language, setting, observations)
        for stage, languages in stages.items()
        for language, settings in languages.items()
        for setting, observations in settings.items()
    ]
    plan = Plan()
    for language in dict.fromkeys(cell.language for cell in cells):
        sides = [[c for c in cells if (c.stage, c.language) == (s, language)] for s in stages]
        for before, after in pairwise(sides):
            _plan_step(plan, before, after)
    used = {cell for match in plan.matches for cell in match}
    plan.unmatched = [cell for cell in cells if cell not in used]
    return plan


def _plan_step(plan: Plan, before: list[Cell], after: list[Cell]) -> None:
    # Where no setting is shared, the nearest are compared, and the result names the confound.
    apart = {(a, b): len(differences(a.setting, b.setting)) for a, b in product(before, after)}
    fewest = min(apart.values(), default=0)
    nearest = [match for match, distance in apart.items() if distance == fewest]
    has_chat = any(cell.format == "chat" for cell in (*before, *after))
    for a, b in sorted(nearest, key=_plainest_first):
        is_control = has_chat and a.format == b.format == "raw"
        crossings = _crossings(a, b, before, after) if is_control and not fewest else ()
        for step, format_alone in crossings:
            plan.matches[step] = "step"
            plan.controls[step] = (a, b), format_alone
        plan.matches[a, b] = "raw_control" if is_control else "step"
    for _, format_alone in plan.controls.values():
        plan.matches.setdefault(format_alone, "format_control")


def _plainest_first(match: Match) -> tuple[bool, bool]:
    setting = dict(match[0].setting)
    return bool(setting.get("instruction") or setting.get("system")), match[0].format == "raw"


def _crossings(
    a: Cell, b: Cell, before: list[Cell], after: list[Cell]
) -> Iterator[tuple[Match, Match]]:
    """A base model against a chat model as each is used, with the chat model against itself."""
    chat_a, chat_b = _in_chat(a, before), _in_chat(b, after)
    if chat_b and not chat_a:
        yield (a, chat_b), (b, chat_b)
    if chat_a and not chat_b:
        yield (chat_a, b), (chat_a, a)


def _in_chat(raw: Cell, cells: list[Cell]) -> Cell | None:
    return next((c for c in cells if differences(raw.setting, c.setting) == ["format"]), None)
