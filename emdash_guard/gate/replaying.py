"""A separation test: saved contexts are replayed, and nothing is sampled."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from emdash_guard.errors import BackendError
from emdash_guard.gate.assertions import ALL, judged, passes
from emdash_guard.gate.baseline import Baseline, conditions_of, counterpart
from emdash_guard.gate.cases import Case
from emdash_guard.gate.result import AgainstBaseline, Result, Rise
from emdash_guard.gate.separation import Contexts, Floats, by_prompt, separation
from emdash_guard.model.request import Request, Response, SavedTokens
from emdash_guard.records.prompts import Message
from emdash_guard.stats.rise import POWER
from emdash_guard.stats.verdicts import Bound, alpha_per_round

_LEAST_SCALE = 0.25
"""A replay has no noise, so a tolerance that shrank with the baseline would flag any change."""


def judge_replay(
    case: Case,
    saved: Contexts,
    responses: Sequence[Response],
    baseline: Baseline | None,
) -> Result:
    test = case.test
    assert test.separation
    readings = np.concatenate([response.dial or () for response in responses])
    if not np.isfinite(readings).all():
        raise BackendError("This model's activations are not finite, so the dial cannot be read.")
    bound = Bound(test.separation.min, test.separation.max)
    check = judged("separation", separation(saved.contexts, readings), bound)
    values = np.array([*by_prompt(saved.contexts, readings).values()]).round(6)
    against = _against(baseline, case, values) if baseline else None
    passed = passes([check], check.settled, test.unsettled)
    notes = [f"{len(readings):,} contexts of {saved.model}, from {len(values):,} prompts."]
    if not check.settled:
        notes.append(f"Unsettled: save more contexts. `unsettled: {test.unsettled}` decided.")
    return Result(
        suite=case.suite,
        test=test.name,
        decoding=case.decoding_name,
        assertion=test.kind,
        marker=saved.marker,
        per=test.assertion.per,
        counting=test.counting,
        greedy=False,
        passed=passed and (against is None or against.holds),
        settled=check.settled,
        samples=1,
        samples_needed=None,
        checks=[check],
        notes=notes,
        groups=[],
        worst=[],
        conditions=conditions_of(case),
        baseline=against,
        separations=values.tolist(),
    )


def replay_requests(case: Case, saved: Contexts) -> list[Request]:
    return [
        Request(
            (Message("user", each.prompt),),
            reasoning_effort=None,
            dial=case.dial,
            replay=SavedTokens(each.tokens, tuple(each.positions), saved.vocabulary),
        )
        for each in saved.contexts
    ]


def _against(baseline: Baseline, case: Case, now: Floats) -> AgainstBaseline:
    """A one-sided t test, paired by prompt."""
    stored, obstacle = counterpart(baseline.run, case, conditions_of(case))
    if stored is None or len(stored.separations) != len(now):
        return AgainstBaseline(obstacle=obstacle or "the baseline has no readings for this test")
    then, tolerance = np.array(stored.separations), case.test.baseline_tolerance
    allowed = then.mean() + tolerance * max(abs(then.mean()), _LEAST_SCALE)
    error, freedom = max((now - then).std(ddof=1) / math.sqrt(len(now)), 1e-6), len(now) - 1
    alpha = alpha_per_round(1, baseline.tests)
    rise = Rise(
        group=ALL,
        scale="separation",
        prompts=len(now),
        before=then.mean(),
        after=now.mean(),
        tolerance=tolerance,
        p=special.stdtr(freedom, (allowed - now.mean()) / error),
        alpha=alpha,
        visible=allowed + error * special.stdtrit(freedom, [1 - alpha, POWER]).sum(),
    )
    return AgainstBaseline(rises=[rise])
