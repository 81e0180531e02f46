"""What a reader must know before trusting a contrast."""

import math
from collections.abc import Iterator

from emdash_guard.analysis.compare.matching import Cell
from emdash_guard.analysis.compare.observations import Observation
from emdash_guard.analysis.compare.pairing import Paired
from emdash_guard.analysis.compare.result import Contrast, Side
from emdash_guard.analysis.compare.settings import describe, excerpt, unstated
from emdash_guard.stats.verdicts import ERROR_RATE

_MANY_UNANSWERED = 0.1


def contrast_notes(
    contrast: Contrast, paired: Paired, factor: int, *, controlled: bool
) -> Iterator[str]:
    """`factor` is the correction for the other contrasts."""
    for side in (contrast.a, contrast.b):
        yield from _side_notes(side)
    if not contrast.prompts:
        yield "No evidence: no prompt was answered on both sides, so nothing was tested."
        return
    if contrast.least_p > ERROR_RATE:
        yield _too_few(contrast, factor)
    if not all(each.prompt or each.labels for each in _firsts(paired)):
        yield (
            "Some records name no prompt, so each is taken to answer a prompt of its own. If "
            "prompts repeat, the clustered p is too small: name their field with --pair-by."
        )
    if contrast.role != "format_control" and not controlled:
        yield from _confound_notes(contrast, paired)


def unmatched_note(cell: Cell) -> str:
    what = ", ".join(filter(None, [cell.language, describe(dict(cell.setting))]))
    return (
        f"Not compared: {len(cell.observations):,} responses of {cell.stage} ({what}). "
        "No neighbouring stage has that language and setting."
    )


def _firsts(paired: Paired) -> list[Observation]:
    return [responses[0] for side in (paired.a, paired.b) for responses in side.values()]


def _side_notes(side: Side) -> Iterator[str]:
    of_all = f"of {side.responses:,} responses of {side.name}"
    unanswered = side.responses - side.answered
    if side.answered and unanswered > _MANY_UNANSWERED * side.responses:
        yield f"{unanswered:,} {of_all} hold nothing to count. The rest may not be typical."
    if side.garbled:
        yield f"{side.garbled:,} {of_all} look garbled, so their dashes may be missed."
    if side.other_script:
        yield f"{side.other_script:,} {of_all} are not in their prompt's script. They count here."
    if side.unshared:
        yield (
            f"Left out: {side.unshared:,} responses of {side.name} to prompts that the other "
            "side was not asked."
        )


def _too_few(contrast: Contrast, factor: int) -> str:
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


def _confound_notes(contrast: Contrast, paired: Paired) -> Iterator[str]:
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
