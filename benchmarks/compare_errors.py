"""How often `compare` raises a false alarm, and how often it finds a change, with few prompts.

python benchmarks/compare_errors.py [--runs 1000] [--prompts 10]

Marks come in bursts, prompts differ, and each stage has its own taste for each prompt. Over
prompts in general the stages are the same, unless a scenario multiplies the em dash's rate.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from emdash_guard.analysis.compare.comparison import compare_stages
from emdash_guard.analysis.compare.counts import CountOptions
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.records.record import Record
from emdash_guard.records.replies import StoredResponse

MARKS = {"em_dash": "—", "en_dash": "–", "colon": ":", "semicolon": ";", "double_hyphen": "--"}
RATES = np.array([2.0, 0.5, 5.0, 2.0, 0.2])
"""Per 1,000 words."""
OPTIONS = CountOptions([BUILT_IN[name] for name in (*MARKS, "dash")], "literal", "words")
SCENARIOS = {
    "no change, 2 stages": {},
    "no change, 3 stages": {"samples": (5, 5, 5)},
    "no change, 1 and 8 samples": {"samples": (1, 8)},
    "no change, a fifth as long": {"length": 0.2},
    "no change, other prompts": {"shared": False},
    "em dash x3": {"rise": 3},
    "em dash x10": {"rise": 10},
}


def responses(
    chance: np.random.Generator,
    prompts: int = 10,
    samples: tuple[int, ...] = (5, 5),
    shared: bool = True,
    rise: float = 1,
    length: float = 1,
) -> Iterator[tuple[str, StoredResponse]]:
    def spread(shape: float) -> np.ndarray:
        return chance.gamma(shape, 1 / shape, (prompts, len(MARKS)))

    topics = spread(2)
    for stage, drawn in enumerate(samples):
        rates = RATES * (topics if shared else spread(2)) * spread(3)
        rates[:, 0] *= rise if stage else 1
        for prompt, rate in enumerate(rates):
            asked = f"Prompt {prompt}" if shared else f"Prompt {prompt} of {stage}"
            record = Record({"prompt": asked}, Path("simulated"), 1)
            for words in (chance.integers(150, 250, drawn) * (length if stage else 1)).astype(int):
                counts = chance.poisson(rate * words / 1000 * chance.gamma(2, 1 / 2))
                marks = "".join(map(str.__mul__, MARKS.values(), counts.tolist()))
                yield f"stage {stage}", StoredResponse("w " * (words - 1) + f"w{marks}", "", record)


def simulate(runs: int, **scenario) -> dict[str, float]:
    """Shares of runs: with any verdict, with any Mann-Whitney p under 0.05, with the em dash up,
    and with the em dash's true rate inside its interval."""
    chance, outcomes = np.random.default_rng(0), []
    for _ in range(runs):
        contrasts = compare_stages(responses(chance, **scenario), OPTIONS).contrasts
        changes = [change for contrast in contrasts for change in contrast.changes]
        outcomes.append(
            [
                any(change.real for change in changes),
                any(change.mannwhitney_p < 0.05 for change in changes),
                changes[0].verdict == "up",
                changes[0].rate_a.low <= RATES[0] <= changes[0].rate_a.high,
            ]
        )
    names = ("any verdict", "any MW p", "em dash up", "covered")
    return dict(zip(names, np.mean(outcomes, axis=0).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--prompts", type=int, default=10)
    arguments = parser.parse_args()
    for name, scenario in SCENARIOS.items():
        shares = simulate(arguments.runs, prompts=arguments.prompts, **scenario)
        figures = "  ".join(f"{key} {share:6.1%}" for key, share in shares.items())
        print(f"{name:28} {figures}", flush=True)


if __name__ == "__main__":
    main()
