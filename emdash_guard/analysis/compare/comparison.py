"""Comparing stages: from their responses to verdicts and causes."""

from collections.abc import Iterable, Sequence

from emdash_guard.analysis.compare.contrast import measure_contrast
from emdash_guard.analysis.compare.matching import plan_matches
from emdash_guard.analysis.compare.notes import contrast_notes, unmatched_note
from emdash_guard.analysis.compare.observations import Cells, Measure, observe
from emdash_guard.analysis.compare.pairing import pair_up
from emdash_guard.analysis.compare.result import Cause, Change, Comparison, Contrast, Verdict
from emdash_guard.errors import InputError
from emdash_guard.files.responses import StoredResponse
from emdash_guard.stats.multiplicity import tarone_factor
from emdash_guard.stats.verdicts import ERROR_RATE

MAX_CONTRASTS = 200


def compare_stages(responses: Iterable[tuple[str, StoredResponse]], measure: Measure) -> Comparison:
    """Compare each stage with the next, in the order in which their names first come."""
    stages = observe(responses, measure)
    plan = plan_matches(stages)
    _check_plan(stages, len(plan.matches))
    pairs = {
        m: pair_up(m[0].observations, m[1].observations, measure.pair_by) for m in plan.matches
    }
    contrasts = {
        match: measure_contrast(*match, role, pairs[match], measure)
        for match, role in plan.matches.items()
    }
    factor = tarone_factor([contrast.least_p for contrast in contrasts.values()], ERROR_RATE)
    for contrast in contrasts.values():
        _decide(contrast, factor)
    for match, contrast in contrasts.items():
        controls = [contrasts[control] for control in plan.controls.get(match, ())]
        for column, change in enumerate(contrast.changes):
            change.cause = _cause(contrast, column, controls) if change.real else None
        contrast.notes += contrast_notes(contrast, pairs[match], factor, controlled=bool(controls))
    return Comparison(
        stages=list(stages),
        counting=measure.counting,
        alpha=ERROR_RATE,
        contrasts=list(contrasts.values()),
        notes=[unmatched_note(cell) for cell in plan.unmatched],
    )


def _check_plan(stages: dict[str, Cells], contrasts: int) -> None:
    if len(stages) < 2:
        raise InputError(f"there is nothing to compare {', '.join(stages)} with.")
    if not contrasts:
        held = "; ".join(f"{name} has {', '.join(cells)}" for name, cells in stages.items())
        raise InputError(f"no two stages in a row share a language: {held}.")
    if contrasts > MAX_CONTRASTS:
        raise InputError(
            f"these stages, languages and settings make {contrasts:,} tables, and the limit is "
            f"{MAX_CONTRASTS}. Narrow them with --groups or --where."
        )


def _decide(contrast: Contrast, factor: int) -> None:
    contrast.least_p = min(contrast.least_p * factor, 1.0)
    for change in contrast.changes:
        if change.corrected_p is not None:
            change.corrected_p = min(change.corrected_p * factor, 1.0)
        change.verdict = _verdict(change, contrast.least_p)


def _verdict(change: Change, least_p: float) -> Verdict:
    if change.corrected_p is None:
        return "no_evidence"
    if not (change.count_a or change.count_b):
        return "not_seen"
    if least_p > ERROR_RATE:
        return "too_few_prompts"
    if change.corrected_p > ERROR_RATE:
        return "unclear"
    return "up" if change.direction == "up" else "down"


def _cause(contrast: Contrast, column: int, controls: Sequence[Contrast]) -> Cause:
    """A cause needs a control that shows the same change. One that shows none proves nothing."""
    if contrast.role == "format_control":
        return "format"
    if not controls:
        return "confounded" if contrast.confounds else "weights"
    verdict = contrast.changes[column].verdict
    raw, format_alone = controls
    by_weights = raw.changes[column].verdict == verdict and not raw.confounds
    if format_alone.changes[column].verdict == verdict:
        return "both" if by_weights else "format"
    return "weights" if by_weights else "unresolved"
