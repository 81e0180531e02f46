"""Finding which responses of two sides answer the same prompt."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from emdash_guard.analysis.compare.observations import PAIR_FIELDS, Observation
from emdash_guard.analysis.compare.result import Pairing
from emdash_guard.errors import InputError

Clusters = dict[Hashable, list[Observation]]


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


def _prompt(each: Observation) -> Hashable:
    if each.prompt:
        return each.earlier_turns, each.prompt
    return next(iter(each.labels.items()), _unmatched(each))


def _unmatched(each: Observation) -> Hashable:
    """A key of its own. The figures come first, to give such keys a steady order."""
    return each.counts, *each.sizes.values(), id(each)


def _cluster(side: Sequence[Observation], key: Callable[[Observation], Hashable]) -> Clusters:
    clusters: Clusters = defaultdict(list)
    for each in side:
        clusters[key(each)].append(each)
    # Sorted, so that the order of a file's rows cannot move a p that is drawn at random.
    return dict(sorted(clusters.items(), key=lambda item: repr(item[0])))


def _by_field(side: Sequence[Observation], name: str) -> Clusters:
    return _cluster(side, lambda each: each.labels.get(name) or _unmatched(each))


def _names_prompts(side: Sequence[Observation], name: str) -> bool:
    """Whether the field has one value for each prompt, unlike a broad category or a row number."""
    if not all(name in each.labels for each in side):
        return False
    both = {(_prompt(each), each.labels[name]) for each in side}
    return len(both) == len({prompt for prompt, _ in both}) == len({label for _, label in both})


def _shared(a: Clusters, b: Clusters, pairing: Pairing, field: str | None = None) -> Paired:
    keys = [key for key in a if key in b]
    return Paired({key: a[key] for key in keys}, {key: b[key] for key in keys}, pairing, field)


def _matches_most(way: Paired, a: Sequence[Observation], b: Sequence[Observation]) -> bool:
    return any(
        2 * sum(map(len, kept.values())) > len(side) for kept, side in ((way.a, a), (way.b, b))
    )
