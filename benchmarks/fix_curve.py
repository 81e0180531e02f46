"""Scales a fix up or down, and measures what it then removes and how far it changes the model.

python -m benchmarks.fix_curve CASE OUT STRENGTH...

Run `python -m benchmarks.fix_targets CASE OUT` first. A strength of 1 is the fix as it was written.
"""

import sys
from pathlib import Path

from benchmarks.fix_targets import CASES, Fixed, describe, fall
from emdash_guard.harm.trial import Trial, TrialInputs
from emdash_guard.measuring.corpus import fixing_splits, text_splits
from emdash_guard.steering.steering import UNSTEERED, Steering


def main(name: str, folder: str, *strengths: str) -> None:
    fixed = Fixed(CASES[name], Path(folder))
    studied, before = fixed.studied, fixed.answers(UNSTEERED)
    trial = Trial(studied, TrialInputs.of(fixing_splits(), text_splits(), fixed.generation))
    trial.read_text()
    for strength in strengths:
        steering = Steering(lora=fixed.lora.scaled(float(strength)))
        (old, new), removed = fall(studied.markers, before, fixed.answers(steering))
        _, divergence = trial.divergence(steering)
        print(
            f"strength {strength}: {old} marks to {new}, a fall of {describe(removed)}; "
            f"worst KL {divergence.spent:.4f} ({divergence.worst_kind}), "
            f"budget {divergence.budget:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
