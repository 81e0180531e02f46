"""The loop that `mine` and `fix` share: sample, fit, sample the edited model, fit again, confirm.

The two commands differ only in their `Fitter`, which makes a circuit or an adapter.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from emdash_guard.errors import SteeringError
from emdash_guard.harm.divergence import Budget
from emdash_guard.harm.outcome import OWN_ANSWERS, Ability, Evaluation, Fitted, Harm, Writing
from emdash_guard.harm.trial import Trial
from emdash_guard.measuring.answers import marks_written
from emdash_guard.measuring.contrast import FEWEST_MARKS
from emdash_guard.measuring.options import FixOptions, Options
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript
from emdash_guard.model.digests import digest
from emdash_guard.model.progress import announce
from emdash_guard.model.request import Response
from emdash_guard.steering.steering import UNSTEERED, Steering

OUT_OF_TIME = "the time ran out. Raise --minutes"
_MOST_TRIES = 6
_STEP_BACK = 0.7
"""An edit that harms the answers is tried again at this share of its strength."""
_SMALL_STEPS_BACK = (0.85, 0.7)
"""These shares are tried if an edit loses a few too many right answers to pass."""


class Fitter(ABC):
    """Fits one kind of edit. Rounds are numbered from 0."""

    noun: str
    target: float
    replacements: Collection[str] = ()
    """The words that took a habit's place, and are now held down too."""

    @abstractmethod
    def sample(self, number: int, steering: Steering) -> Sequence[Transcript]:
        """Sample this round's training answers. In the first round, raise if they are no use."""

    @abstractmethod
    def fit(self, number: int, budget: Budget) -> None:
        """Fit the edit to the answers of every round so far."""

    @abstractmethod
    def why_stop(self, rounds: int, budget: Budget) -> str | None:
        """Why another round would not help, after this many. It ends "Fitting stopped because"."""

    @abstractmethod
    def steering(self, strength: float = 1.0) -> Steering | None:
        """The edit so far, or a milder one. None if nothing is left of it."""

    @abstractmethod
    def describe(self, strength: float) -> str:
        """That edit, as the subject of a sentence."""

    def spare_text(self, budget: Budget) -> bool:
        """Refit an edit that changes ordinary text too much. False if there is no way to."""
        return False

    def finished(self, steering: Steering) -> Steering:
        """The same edit in the form in which it is saved."""
        return steering


class SavedRounds:
    """What each round has fitted. It is in the cache, so a run that was killed goes on from it."""

    def __init__(self, studied: StudiedModel, options: Options | FixOptions, *inputs: Any) -> None:
        self._cache = studied.cache[0] if studied.cache else None
        model = studied.cache and studied.cache[1]
        markers = [(marker.name, marker.fingerprint) for marker in studied.markers]
        settings = replace(options, gate_prompts=frozenset())
        self._key = digest(["fitting", model, settings, markers, *inputs])

    def get(self, number: int) -> Mapping[str, Any]:
        """It is empty if the round was not saved."""
        found = self._cache.get(self._key, [str(number)]) if self._cache else {}
        return found[str(number)].details if found else {}

    def put(self, number: int, details: dict[str, Any]) -> None:
        if self._cache:
            self._cache.put(self._key, str(number), Response("", details=details))

    def forget(self) -> None:
        if self._cache:
            self._cache.discard(self._key, time.time())


def fit_in_rounds(fitter: Fitter, trial: Trial, model_name: str) -> tuple[Steering, Fitted]:
    """The strongest edit that does not fail the harm verdict, and how it came about."""
    studied, rounds = trial.studied, 1
    announce("Round 1: sampling the model")
    first = fitter.sample(0, UNSTEERED)
    budget = trial.read_text()
    fitter.fit(0, budget)
    while not (stopped := fitter.why_stop(rounds, budget)):
        announce(f"Round {rounds + 1}: sampling the edited model")
        known = len(fitter.replacements)
        removed = _removed(studied, first, fitter.sample(rounds, fitter.steering() or UNSTEERED))
        if removed:
            shares = ", ".join(f"{name} {max(share, 0):.0%}" for name, share in removed.items())
            announce(f"Removed so far, in the training answers: {shares}")
        fitter.fit(rounds, budget)
        rounds += 1
        is_reached = bool(removed) and min(removed.values()) >= fitter.target
        if is_reached and len(fitter.replacements) == known:
            stopped = "it reached its target on the training prompts"
            break
    steering, evaluation, rejected = _harmless(fitter, trial, budget, model_name)
    if rejected:
        also = f", and {stopped}" if stopped == OUT_OF_TIME else ""
        stopped = f"a stronger {fitter.noun} did not pass the harm verdict{also}"
    return steering, Fitted(
        evaluation=evaluation,
        stopped=stopped,
        cut_short=trial.clock.cut_short,
        rejected=rejected,
        rounds=rounds,
        left=_left(evaluation, fitter.target, marks_written(studied, first), stopped),
        replacements=list(fitter.replacements),
    )


def _removed(
    studied: StudiedModel, before: Sequence[Transcript], after: Sequence[Transcript]
) -> dict[str, float]:
    """How far the rate fell, for each marker that the unedited model wrote."""
    old_size, new_size = (sum(len(t.answer) for t in side) for side in (before, after))
    old, new = marks_written(studied, before), marks_written(studied, after)
    return {
        name: 1 - (new[name] / new_size) / (marks / old_size)
        for name, marks in old.items()
        if marks and new_size
    }


def _harmless(
    fitter: Fitter, trial: Trial, budget: Budget, model_name: str
) -> tuple[Steering, Evaluation, list[str]]:
    """Make the edit milder until it no longer fails. A sentence on each failure is returned too.

    A check that has failed once must then pass. Otherwise the tries would end as soon as the same
    harm was merely too faint to prove.
    """
    rejected: list[str] = []
    failed: set[Hashable] = set()
    strength, reasons, notes = 1.0, list[str](), list[str]()
    while len(rejected) < _MOST_TRIES and (steering := fitter.steering(strength)):
        measured = _, divergence = trial.divergence(steering)
        if divergence.status == "fail":
            is_first_try = not rejected and not notes
            if is_first_try and divergence.worst_kind != OWN_ANSWERS and fitter.spare_text(budget):
                notes.append(
                    f"The {fitter.noun} did not pass at first, so it was trained further to leave "
                    f"documents alone. This was the first result: {divergence.reason}"
                )
                continue
            # The KL grows with the square of an edit's strength. A user's own budget also bounds
            # the rise in perplexity, which may grow only in proportion to it.
            power = 1 if rejected and not divergence.budget_bits else 0.5
            factor = min(max(0.95 * (divergence.budget / divergence.spent) ** power, 0.3), 0.95)
            reasons = [divergence.reason]
        elif milder := _step_to_a_pass(fitter, trial, strength):
            factor, reasons = milder
        else:
            trial.keep_to_the_clock(steering := fitter.finished(steering))
            evaluation = trial.evaluate(model_name, steering, measured=measured)
            factor, reasons = _STEP_BACK, _objections(evaluation.harm, failed)
            if not reasons:
                notes += evaluation.notes
                return steering, evaluation.model_copy(update={"notes": notes}), rejected
        rejected.append(f"{fitter.describe(strength)} did not pass. {' '.join(reasons)}")
        announce(rejected[-1])
        strength *= factor
    names = " and ".join(marker.name for marker in trial.studied.markers)
    raise SteeringError(
        f"No {fitter.noun} was written, because each of the {len(rejected)} that were tried for "
        f"{names} harmed the model. The mildest failed for this reason: {' '.join(reasons)} Try "
        "other --layers, a lower --target, or fewer habits."
    )


def _step_to_a_pass(
    fitter: Fitter, trial: Trial, strength: float
) -> tuple[float, list[str]] | None:
    """The share of this strength that passes on right answers, and why the whole does not.

    None if the whole passes, or if no small step helps. The edit then keeps its strength.
    """
    whole = fitter.steering(strength)
    if trial.clock.is_limited or not whole or not (doubts := trial.doubts(whole)):
        return None
    for share in _SMALL_STEPS_BACK:
        milder = fitter.steering(share * strength)
        if milder and not trial.doubts(milder):
            return share, [each.reason for each in doubts]
    return None


def _objections(harm: Harm, failed: set[Hashable]) -> list[str]:
    """The reasons to reject an edit. `failed` holds the checks that earlier ones failed."""
    checks: dict[Hashable, Ability | Writing] = {(c.name, c.decoding): c for c in harm.writing}
    checks |= {each.name: each for each in harm.ability if not each.part_of}
    failed |= {key for key, check in checks.items() if check.status == "fail"}
    unproven = [c.reason for key, c in checks.items() if key in failed and c.status != "pass"]
    return list(dict.fromkeys([*harm.reasons("fail"), *unproven]))


def _left(
    evaluation: Evaluation, target: float, trained_on: Mapping[str, int], stopped: str
) -> dict[str, str]:
    """Why each habit that is still in the held-out answers missed the target."""
    left = {}
    for habit in evaluation.circuit.markers:
        if not habit.marks or (habit.suppression and habit.suppression.value >= target):
            continue
        if trained_on[habit.marker] < FEWEST_MARKS:
            why = (
                f"The first training answers had fewer than {FEWEST_MARKS} marks to learn from. "
                "Give --prompts that bring out more."
            )
        else:
            why = f"Fitting stopped because {stopped}."
        left[habit.marker] = f"the fall was less than the target of {target:.0%}. {why}"
    return left
