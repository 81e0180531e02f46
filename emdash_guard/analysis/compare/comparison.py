"""Comparing each stage with the next, and giving each change a verdict, a cause and any notes."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise

from emdash_guard.analysis.compare.contrast import (
    Match,
    Paired,
    ResponseGroup,
    measure_contrast,
    pair_up,
    plan_matches,
)
from emdash_guard.analysis.compare.counts import (
    CountOptions,
    ResponseCounts,
    StageResponses,
    count_responses,
    describe,
    excerpt,
    unstated,
)
from emdash_guard.analysis.compare.result import (
    Cause,
    Change,
    MarkerTrend,
    Series,
    Side,
    StageComparison,
    StageContrast,
    Verdict,
)
from emdash_guard.errors import InputError
from emdash_guard.records.replies import StoredResponse
from emdash_guard.stats.significance import tarone_factor
from emdash_guard.stats.verdicts import ERROR_RATE

# A series of many stages: the first against the last, and the stage at which a change began.

FEWEST_STAGES = 4
_NUMBER = re.compile(r"\d+")


def in_natural_order(names: Sequence[str]) -> list[str]:
    """Sort names that differ only in a number, as a shell puts step-1038 before step-173."""
    if len(names) < 3 or len({_NUMBER.sub("#", name) for name in names}) > 1:
        return list(names)
    return sorted(names, key=lambda name: [int(number) for number in _NUMBER.findall(name)])


def complete_series(
    steps: Mapping[Match, StageContrast], stages: Sequence[str]
) -> Iterator[list[ResponseGroup]]:
    """For each language and setting that every stage has, the stages' groups in order."""
    following = {a: b for a, b in steps if a.stage != b.stage and a.setting == b.setting}
    for group in following if len(stages) >= FEWEST_STAGES else ():
        chain = [group]
        while chain[-1] in following:
            chain.append(following[chain[-1]])
        if len(chain) == len(stages):
            yield chain


def build_series(
    chain: Sequence[ResponseGroup],
    steps: Sequence[StageContrast],
    overall: StageContrast,
    against_first: Callable[[ResponseGroup], StageContrast],
) -> Series:
    """Find where each change began, by testing each stage against the first, from the last back.

    Each of those tests is made only if all later ones found the change, so they need no further
    correction (a fixed sequence: Westfall and Krishen, 2001).
    """
    courses = []
    for column, change in enumerate(overall.changes):
        since = chain[-1].stage if change.real else None
        for group in reversed(chain[1:-1]) if change.real else ():
            if against_first(group).changes[column].verdict != change.verdict:
                break
            since = group.stage
        changes = [step.changes[column] for step in steps]
        jumps = {step.b.name: c.verdict for step, c in zip(steps, changes, strict=True) if c.real}
        rates = [change.rate_a, *(c.rate_b for c in changes[:-1]), change.rate_b]
        courses.append(MarkerTrend(rates, change, since, jumps))
    first = chain[0]
    return Series(
        title=", ".join(filter(None, [first.language, describe(dict(first.setting))])),
        stages=[group.stage for group in chain],
        per=overall.per,
        prompts=overall.prompts,
        courses=courses,
        notes=overall.notes,
    )


# The comparison as a whole.

MAX_CONTRASTS = 200
_MANY_UNANSWERED = 0.1
_REORDERED = "The stages were put in the order of the numbers in their names."


def compare_stages(
    responses: Iterable[tuple[str, StoredResponse]],
    options: CountOptions,
    *,
    keep_order: bool = False,
) -> StageComparison:
    """Compare each stage with the next. Names that differ only in a number are put in its order."""
    stages = count_responses(responses, options)
    order = list(stages) if keep_order else in_natural_order(list(stages))
    notes = [_REORDERED] * (order != list(stages))
    stages = {name: stages[name] for name in order}
    plan = plan_matches(stages)
    _check_plan(stages, len(plan.matches))
    pairs = {m: pair_up(m[0].responses, m[1].responses, options.pair_by) for m in plan.matches}
    contrasts = {
        match: measure_contrast(*match, role, pairs[match], options)
        for match, role in plan.matches.items()
    }
    found = list(complete_series(contrasts, order))
    ends = [_measured(chain[0], chain[-1], options) for chain in found]
    family = [*contrasts.values(), *(contrast for contrast, _ in ends)]
    factor = tarone_factor([contrast.least_p for contrast in family], ERROR_RATE)
    for contrast in contrasts.values():
        _set_verdicts(contrast, factor)
    for match, contrast in contrasts.items():
        controls = [contrasts[control] for control in plan.controls.get(match, ())]
        for column, change in enumerate(contrast.changes):
            change.cause = _cause(contrast, column, controls) if change.real else None
        contrast.notes += _contrast_notes(contrast, pairs[match], factor, controlled=bool(controls))
    series = []
    for chain, (overall, paired) in zip(found, ends, strict=True):
        _set_verdicts(overall, factor)
        overall.notes += _contrast_notes(overall, paired, factor, controlled=False)
        against_first = cache(partial(_contrast_with_verdicts, options, factor, chain[0]))
        series.append(
            build_series(chain, [contrasts[m] for m in pairwise(chain)], overall, against_first)
        )
    return StageComparison(
        stages=list(stages),
        counting=options.counting,
        alpha=ERROR_RATE,
        contrasts=list(contrasts.values()),
        notes=notes + [_unmatched_note(group) for group in plan.unmatched],
        series=sorted(series, key=lambda one: -one.prompts),
    )


def _measured(
    a: ResponseGroup, b: ResponseGroup, options: CountOptions
) -> tuple[StageContrast, Paired]:
    paired = pair_up(a.responses, b.responses, options.pair_by)
    return measure_contrast(a, b, "step", paired, options), paired


def _contrast_with_verdicts(
    options: CountOptions, factor: int, a: ResponseGroup, b: ResponseGroup
) -> StageContrast:
    contrast, _ = _measured(a, b, options)
    _set_verdicts(contrast, factor)
    return contrast


def _check_plan(stages: dict[str, StageResponses], contrasts: int) -> None:
    if len(stages) < 2:
        raise InputError(f"there is nothing to compare {', '.join(stages)} with.")
    if not contrasts:
        held = "; ".join(f"{name} has {', '.join(groups)}" for name, groups in stages.items())
        raise InputError(f"no stage shares a language with the next one: {held}.")
    if contrasts > MAX_CONTRASTS:
        raise InputError(
            f"these stages, languages and settings make {contrasts:,} tables, and the limit is "
            f"{MAX_CONTRASTS}. Narrow them with --groups or --where."
        )


def _set_verdicts(contrast: StageContrast, factor: int) -> None:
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


def _cause(contrast: StageContrast, column: int, controls: Sequence[StageContrast]) -> Cause:
    """A cause is named only if its control shows the same change."""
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


def _contrast_notes(
    contrast: StageContrast, paired: Paired, factor: int, *, controlled: bool
) -> Iterator[str]:
    """`factor` is the correction for the other contrasts."""
    for side in (contrast.a, contrast.b):
        yield from _side_notes(side)
    if not contrast.prompts:
        yield "No evidence: no prompt was answered on both sides, so nothing was tested."
        return
    if contrast.least_p > ERROR_RATE:
        yield _too_few(contrast, factor)
    if not all(response.prompt or response.labels for response in _firsts(paired)):
        yield (
            "Some records name no prompt, so each is assumed to answer a different one. If prompts "
            "repeat, the p-values are too small. In that case, give their field to --pair-by."
        )
    if contrast.role != "format_control" and not controlled:
        yield from _confound_notes(contrast, paired)


def _unmatched_note(group: ResponseGroup) -> str:
    what = ", ".join(filter(None, [group.language, describe(dict(group.setting))]))
    return (
        f"{len(group.responses):,} responses of {group.stage} ({what}) were not compared, because "
        "neither the stage before it nor the one after has that language and setting."
    )


def _firsts(paired: Paired) -> list[ResponseCounts]:
    return [responses[0] for side in (paired.a, paired.b) for responses in side.values()]


def _side_notes(side: Side) -> Iterator[str]:
    of_all = f"of {side.responses:,} responses of {side.name}"
    unanswered = side.responses - side.answered
    if side.answered and unanswered > _MANY_UNANSWERED * side.responses:
        yield f"{unanswered:,} {of_all} have no prose to count. The rest may not be typical."
    if side.truncated:
        yield (
            f"{side.truncated:,} {of_all} were cut short, so they do not count for markers that "
            "look at the end of an answer."
        )
    if side.garbled:
        yield f"{side.garbled:,} {of_all} look garbled, so some dashes cannot be measured."
    if side.other_languages:
        yield (
            f"{sum(side.other_languages.values()):,} {of_all} are in "
            f"{' or '.join(list(side.other_languages)[:3])}. English-only markers leave them out."
        )
    if side.other_script:
        yield f"{side.other_script:,} {of_all} use a different writing system from their prompt."
    if side.unshared:
        yield (
            f"{side.unshared:,} responses of {side.name} were left out, because the other side "
            "was not asked their prompts."
        )


def _too_few(contrast: StageContrast, factor: int) -> str:
    # Once it is large enough, this contrast joins those that are corrected for.
    shares = factor + 1
    if contrast.pairing == "none":
        needed = next(n for n in range(2, 99) if 2 * shares / math.comb(2 * n, n) <= ERROR_RATE)
    else:
        needed = math.ceil(math.log2(2 * shares / ERROR_RATE))
    return (
        f"Too few prompts: with {contrast.prompts}, no change can be significant, because the "
        f"corrected p cannot be below {contrast.least_p:.2g}. Use {needed} or more. More samples "
        "of the same prompts do not help."
    )


def _confound_notes(contrast: StageContrast, paired: Paired) -> Iterator[str]:
    confounds = contrast.confounds
    control = "To tell them apart, have both models continue the same text in raw format."
    if "format" in confounds:
        yield f"A change may come from the weights or the prompt format, as both differ. {control}"
    elif "wording" in confounds:
        pairs = zip(paired.a.values(), paired.b.values(), strict=True)
        a, b = max(((a[0].prompt, b[0].prompt) for a, b in pairs), key=lambda p: p[0] != p[1])
        yield (
            f"The prompts are worded differently ({excerpt(a)}, {excerpt(b)}), so a "
            f"change may come from the prompt format and not the weights. {control}"
        )
    if "prompts" in confounds:
        yield "The two sides were asked different prompts, which could explain any change."
    if others := [name for name in confounds if name not in ("format", "wording", "prompts")]:
        yield f"The two sides differ in {' and '.join(others)}, which could explain any change."
    if names := unstated(contrast.a.setting, contrast.b.setting):
        yield f"Only one side records its {', '.join(names)}. Check that both used the same."
