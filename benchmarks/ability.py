"""How often the ability check errs in simulation, and what real models score on the quick set.

python -m benchmarks.ability            # the simulation
python -m benchmarks.ability MODEL...   # each model's scores
"""

import sys
import time
from collections import Counter

import numpy as np

from emdash_guard.harm.ability import Graded, answer, compare, quick_set
from emdash_guard.measuring.options import BRIEF

RUNS, SCORE = 400, 0.7
# The shares of all questions that are lost and gained, and the one category that loses, if any.
SCENARIOS = [
    (0.0, 0.0, None),
    (0.01, 0.01, None),
    (0.03, 0.03, None),
    (0.10, 0.10, None),
    (0.06, 0.01, None),
    (0.11, 0.01, None),
    (0.06, 0.0, "code"),
]


def simulate(lose: float, gain: float, only: str | None) -> str:
    random, categories = np.random.default_rng(0), [q.category for q in quick_set().questions]
    can_lose = np.array([only in (None, category) for category in categories])
    statuses, covered = Counter[str](), 0
    for _ in range(RUNS):
        before = random.random(len(categories)) < SCORE
        chances = np.where(before, can_lose * lose / SCORE / can_lose.mean(), gain / (1 - SCORE))
        after = before ^ (random.random(len(categories)) < chances)
        old, new = (
            [Graded("", "", *pair) for pair in zip(side.tolist(), categories, strict=True)]
            for side in (before, after)
        )
        whole = compare("it", old, new)[0]
        statuses[whole.status] += 1
        covered += whole.loss.high >= lose - gain
    shares = ", ".join(f"{s} {statuses[s] / RUNS:.1%}" for s in ("pass", "not shown", "fail"))
    where = f" (all in {only})" if only else ""
    return f"{lose:.0%} lost{where}, {gain:.0%} gained: {shares}; bound held {covered / RUNS:.1%}"


def score(model: str) -> str:
    from emdash_guard.measuring.studied_model import load_studied_model
    from emdash_guard.model.checkpoint import find_checkpoint

    studied, questions = load_studied_model(find_checkpoint(model)), quick_set()
    started = time.process_time()
    graded = answer(studied, questions, BRIEF)
    seconds = time.process_time() - started
    found = compare(questions.name, graded, graded)
    scores = ", ".join(f"{each.name} {each.before / each.questions:.0%}" for each in found)
    cut = sum(each.truncated for each in graded)
    return f"{model}: {scores}; {cut} cut off; unchanged: {found[0].status}; {seconds:.0f} s of CPU"


if __name__ == "__main__":
    for line in map(score, sys.argv[1:]) if sys.argv[1:] else (simulate(*s) for s in SCENARIOS):
        print(line, flush=True)
