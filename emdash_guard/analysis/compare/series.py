"""Many stages as a series: first against last, and the step from which a change holds."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from emdash_guard.analysis.compare.matching import Cell, Match
from emdash_guard.analysis.compare.result import Course, Series, StageContrast
from emdash_guard.analysis.compare.settings import describe

FEWEST_STAGES = 4
_NUMBER = re.compile(r"\d+")


def in_natural_order(names: Sequence[str]) -> list[str]:
    """A shell puts step-1038 before step-173. Names that differ in more are left as they came."""
    if len(names) < 3 or len({_NUMBER.sub("#", name) for name in names}) > 1:
        return list(names)
    return sorted(names, key=lambda name: [int(number) for number in _NUMBER.findall(name)])


def chains(steps: Mapping[Match, StageContrast], stages: Sequence[str]) -> Iterator[list[Cell]]:
    """Cells of one language and setting that go through every stage."""
    following = {a: b for a, b in steps if a.stage != b.stage and a.setting == b.setting}
    for cell in following if len(stages) >= FEWEST_STAGES else ():
        chain = [cell]
        while chain[-1] in following:
            chain.append(following[chain[-1]])
        if len(chain) == len(stages):
            yield chain


def follow(
    chain: Sequence[Cell],
    steps: Sequence[StageContrast],
    overall: StageContrast,
    against_first: Callable[[Cell], StageContrast],
) -> Series:
    """From the last stage back, a change holds until one is not shown to differ from the first.

    Each of those tests is made only if all later ones found the change, so they need no further
    correction (a fixed sequence: Westfall and Krishen, 2001).
    """
    courses = []
    for column, change in enumerate(overall.changes):
        since = chain[-1].stage if change.real else None
        for cell in reversed(chain[1:-1]) if change.real else ():
            if against_first(cell).changes[column].verdict != change.verdict:
                break
            since = cell.stage
        changes = [step.changes[column] for step in steps]
        jumps = {step.b.name: c.verdict for step, c in zip(steps, changes, strict=True) if c.real}
        rates = [change.rate_a, *(c.rate_b for c in changes[:-1]), change.rate_b]
        courses.append(Course(rates, change, since, jumps))
    first = chain[0]
    return Series(
        title=", ".join(filter(None, [first.language, describe(dict(first.setting))])),
        stages=[cell.stage for cell in chain],
        per=overall.per,
        prompts=overall.prompts,
        courses=courses,
        notes=overall.notes,
    )
