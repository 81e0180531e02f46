"""From dial readings at replayed contexts to the separation, with the prompt as the unit."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special

from emdash_guard.gate.contexts import Context, fewer_prompts
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.verdicts import ERROR_RATE

Floats = NDArray[np.float64]


def at_marks(contexts: Sequence[Context]) -> NDArray[np.bool_]:
    """Which readings are at a mark. Readings follow the contexts, and each one's `positions`."""
    return np.array([at in each.marks for each in contexts for at in each.positions])


def by_prompt(contexts: Sequence[Context], readings: Floats) -> dict[str, float]:
    """A value for each prompt, whose mean is the separation and whose spread gives its error.

    This is the linearised difference of two ratio estimators (Cochran, Sampling Techniques,
    ch. 6). It is linear in the readings, so two models' values can be compared in pairs.
    """
    numbers = {text: n for n, text in enumerate(dict.fromkeys(each.prompt for each in contexts))}
    prompts = [numbers[each.prompt] for each in contexts for _ in each.positions]
    marked = at_marks(contexts)
    high, low = readings[marked].mean(), readings[~marked].mean()
    pulls = np.where(marked, (readings - high) / marked.sum(), (low - readings) / (~marked).sum())
    values = high - low + len(numbers) * np.bincount(prompts, pulls)
    return dict(zip(numbers, values.tolist(), strict=True))


def separation(contexts: Sequence[Context], readings: Floats) -> Estimate:
    """The mean reading at marks less that at contrasts.

    Given the difference of two models' readings, it is the paired change. The degrees of freedom
    are those of the rarer kind of decision.
    """
    values = np.array([*by_prompt(contexts, readings).values()])
    quantile = special.stdtrit(fewer_prompts(tuple(contexts)) - 1, 1 - ERROR_RATE / 2)
    value, margin = float(values.mean()), float(quantile * values.std(ddof=1) / len(values) ** 0.5)
    return Estimate(value, value - margin, value + margin)
