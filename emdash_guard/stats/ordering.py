"""How far rates agree with an expected order."""

from collections.abc import Sequence
from itertools import combinations, product

from emdash_guard.stats.intervals import Estimate


def agreement(tiers: Sequence[Sequence[Estimate]], floor: float) -> Estimate | None:
    """The share of pairs from different tiers in which the earlier tier has the higher rate.

    This is Goodman and Kruskal's gamma on a scale of 0 to 1, except that a tie counts against
    the order, and a pair is left out when neither rate reaches `floor`. The limits put every
    pair that the rates' intervals leave open against the order, and for it. None means that no
    pair can reach the floor.
    """
    pairs = [pair for two in combinations(tiers, 2) for pair in product(*two)]
    open_pairs = [(a, b) for a, b in pairs if max(a.high, b.high) >= floor]
    if not open_pairs:
        return None
    right = sum(a.value > b.value and a.value >= floor for a, b in open_pairs)
    wrong = sum(b.value >= max(a.value, floor) for a, b in open_pairs)
    surely_right = sum(a.low > b.high and a.low >= floor for a, b in open_pairs)
    surely_wrong = sum(b.low >= max(a.high, floor) for a, b in open_pairs)
    maybe_right = sum(a.high > b.low and a.high >= floor for a, b in open_pairs)
    maybe_wrong = sum(b.high >= max(a.low, floor) for a, b in open_pairs)
    return Estimate(
        _share(right, wrong), _share(surely_right, maybe_wrong), _share(maybe_right, surely_wrong)
    )


def _share(right: int, wrong: int) -> float:
    return right / (right + wrong) if wrong else 1.0
