"""Comparing stages, from their responses to verdicts, causes and caveats."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise

from emdash_guard.analysis.compare.contrast import (
    Cell,
    Match,
    Paired,
    measure_contrast,
    pair_up,
    plan_matches,
)
from emdash_guard.analysis.compare.counts import (
    Cells,
    CountOptions,
    ResponseCounts,
    count_responses,
    describe,
    excerpt,
    unstated,
)
from emdash_guard.analysis.compare.result import (
    Cause,
    Change,
    Course,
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

# Many stages as a series: first against last, and the step from which a change holds.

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


# Comparing stages: from their responses to verdicts, causes and caveats.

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
    found = list(chains(contrasts, order))
    ends = [_measured(chain[0], chain[-1], options) for chain in found]
    family = [*contrasts.values(), *(contrast for contrast, _ in ends)]
    factor = tarone_factor([contrast.least_p for contrast in family], ERROR_RATE)
    for contrast in contrasts.values():
        _decide(contrast, factor)
    for match, contrast in contrasts.items():
        controls = [contrasts[control] for control in plan.controls.get(match, ())]
        for column, change in enumerate(contrast.changes):
            change.cause = _cause(contrast, column, controls) if change.real else None
        contrast.notes += _contrast_notes(contrast, pairs[match], factor, controlled=bool(controls))
    series = []
    for chain, (overall, paired) in zip(found, ends, strict=True):
        _decide(overall, factor)
        overall.notes += _contrast_notes(overall, paired, factor, controlled=False)
        against_first = cache(partial(_decided, options, factor, chain[0]))
        series.append(
            follow(chain, [contrasts[m] for m in pairwise(chain)], overall, against_first)
        )
    return StageComparison(
        stages=list(stages),
        counting=options.counting,
        alpha=ERROR_RATE,
        contrasts=list(contrasts.values()),
        notes=notes + [_unmatched_note(cell) for cell in plan.unmatched],
        series=sorted(series, key=lambda one: -one.prompts),
    )


def _measured(a: Cell, b: Cell, options: CountOptions) -> tuple[StageContrast, Paired]:
    paired = pair_up(a.responses, b.responses, options.pair_by)
    return measure_contrast(a, b, "step", paired, options), paired


def _decided(options: CountOptions, factor: int, a: Cell, b: Cell) -> StageContrast:
    contrast, _ = _measured(a, b, options)
    _decide(contrast, factor)
    return contrast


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


def _decide(contrast: StageContrast, factor: int) -> None:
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
            "Some records name no prompt, so each is taken to answer a prompt of its own. If "
            "prompts repeat, the clustered p is too small: name their field with --pair-by."
        )
    if contrast.role != "format_control" and not controlled:
        yield from _confound_notes(contrast, paired)


def _unmatched_note(cell: Cell) -> str:
    what = ", ".join(filter(None, [cell.language, describe(dict(cell.setting))]))
    return (
        f"Not compared: {len(cell.responses):,} responses of {cell.stage} ({what}). "
        "No neighbouring stage has that language and setting."
    )


def _firsts(paired: Paired) -> list[ResponseCounts]:
    return [responses[0] for side in (paired.a, paired.b) for responses in side.values()]


def _side_notes(side: Side) -> Iterator[str]:
    of_all = f"of {side.responses:,} responses of {side.name}"
    unanswered = side.responses - side.answered
    if side.answered and unanswered > _MANY_UNANSWERED * side.responses:
        yield f"{unanswered:,} {of_all} hold nothing to count. The rest may not be typical."
    if side.truncated:
        yield f"{side.truncated:,} {of_all} were cut short. Markers of endings leave them out."
    if side.garbled:
        yield f"{side.garbled:,} {of_all} look garbled, so some dashes cannot be measured."
    if side.other_languages:
        yield (
            f"{sum(side.other_languages.values()):,} {of_all} are in "
            f"{' or '.join(list(side.other_languages)[:3])}. English-only markers leave them out."
        )
    if side.other_script:
        yield f"{side.other_script:,} {of_all} are in another script than their prompt."
    if side.unshared:
        yield (
            f"Left out: {side.unshared:,} responses of {side.name} to prompts that the other "
            "side was not asked."
        )


def _too_few(contrast: StageContrast, factor: int) -> str:
    # Once it is large enough, this contrast joins those that are corrected for.
    shares = factor + 1
    if contrast.pairing == "none":
        needed = next(n for n in range(2, 99) if 2 * shares / math.comb(2 * n, n) <= ERROR_RATE)
    else:
        needed = math.ceil(math.log2(2 * shares / ERROR_RATE))
    return (
        f"Too few prompts: with {contrast.prompts}, no change could be significant (the least "
        f"corrected p is {contrast.least_p:.2g}). Use {needed} or more; more samples do not help."
    )


def _confound_notes(contrast: StageContrast, paired: Paired) -> Iterator[str]:
    confounds = contrast.confounds
    control = "To tell them apart, give both the same text to continue raw."
    if "format" in confounds:
        yield f"Confounded: the prompt format changes along with the weights. {control}"
    elif "wording" in confounds:
        pairs = zip(paired.a.values(), paired.b.values(), strict=True)
        a, b = max(((a[0].prompt, b[0].prompt) for a, b in pairs), key=lambda p: p[0] != p[1])
        yield (
            f"Confounded: the prompts are worded differently ({excerpt(a)}, {excerpt(b)}), so a "
            f"change may come from the prompt format and not the weights. {control}"
        )
    if "prompts" in confounds:
        yield "Confounded: the sides were asked different prompts, which may cause any change."
    if others := [name for name in confounds if name not in ("format", "wording", "prompts")]:
        yield f"Confounded: the sides differ in {' and '.join(others)}, which may cause any change."
    if facets := unstated(contrast.a.setting, contrast.b.setting):
        yield f"Only one side records its {', '.join(facets)}. Check that the other's match."
