"""Choosing which sides to set against each other, and which of their prompts match."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product

from emdash_guard.analysis.compare.observations import PAIR_FIELDS, Cells, Observation
from emdash_guard.analysis.compare.result import Pairing, Role
from emdash_guard.analysis.compare.settings import Setting, differences
from emdash_guard.errors import InputError

Clusters = dict[Hashable, list[Observation]]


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


@dataclass(frozen=True)
class Paired:
    """When the sides are paired, both hold the same keys in the same order."""

    a: Clusters
    b: Clusters
    pairing: Pairing
    field: str | None = None


def pair_up(a: Sequence[Observation], b: Sequence[Observation], pair_by: str | None) -> Paired:
    """Pair by the prompt, or else by a field that names it, if most of a side is matched so."""
    if pair_by:
        paired = _shared(_by_field(a, pair_by), _by_field(b, pair_by), "field", pair_by)
        if not paired.a:
            raise InputError(f"--pair-by {pair_by}: the two sides have no value of it in common.")
        return paired
    alone = Paired(_cluster(a, _prompt), _cluster(b, _prompt), "none")
    ways = [_shared(alone.a, alone.b, "prompt")] if all(o.prompt for o in (*a, *b)) else []
    ways += [
        _shared(_by_field(a, name), _by_field(b, name), "field", name)
        for name in PAIR_FIELDS
        if _names_prompts(a, name) and _names_prompts(b, name)
    ]
    return next((way for way in ways if _matches_most(way, a, b)), alone)


def _prompt(observation: Observation) -> Hashable:
    if observation.prompt:
        return observation.earlier_turns, observation.prompt
    return next(iter(observation.labels.items()), _unmatched(observation))


def _unmatched(observation: Observation) -> Hashable:
    """A key of its own. The figures come first, to give such keys a steady order."""
    return observation.counts, *observation.sizes.values(), id(observation)


def _cluster(side: Sequence[Observation], key: Callable[[Observation], Hashable]) -> Clusters:
    clusters: Clusters = defaultdict(list)
    for observation in side:
        clusters[key(observation)].append(observation)
    # Sorted, so that the order of a file's rows cannot move a p that is drawn at random.
    return dict(sorted(clusters.items(), key=lambda item: repr(item[0])))


def _by_field(side: Sequence[Observation], name: str) -> Clusters:
    return _cluster(
        side, lambda observation: observation.labels.get(name) or _unmatched(observation)
    )


def _names_prompts(side: Sequence[Observation], name: str) -> bool:
    """Whether the field has one value for each prompt, unlike a broad category or a row number."""
    if not all(name in observation.labels for observation in side):
        return False
    both = {(_prompt(observation), observation.labels[name]) for observation in side}
    return len(both) == len({prompt for prompt, _ in both}) == len({label for _, label in both})


def _shared(a: Clusters, b: Clusters, pairing: Pairing, field: str | None = None) -> Paired:
    keys = [key for key in a if key in b]
    return Paired({key: a[key] for key in keys}, {key: b[key] for key in keys}, pairing, field)


def _matches_most(way: Paired, a: Sequence[Observation], b: Sequence[Observation]) -> bool:
    return any(
        2 * sum(map(len, kept.values())) > len(side) for kept, side in ((way.a, a), (way.b, b))
    )
