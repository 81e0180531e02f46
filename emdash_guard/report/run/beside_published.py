"""This run's figures beside those published for known models."""

from collections.abc import Iterator

from emdash_guard.gate.result import Result
from emdash_guard.report.blocks import Block, Dot, DotPlot, Section, Table, Text, spread
from emdash_guard.report.run import published, verdicts
from emdash_guard.stats.intervals import Estimate


def published_section(results: list[Result]) -> Section:
    """Only tests that ask their prompts plainly measure what the studies did."""
    plain = [
        result
        for result in results
        if result.assertion in ("rate", "share") and result.conditions.get("format") == "chat"
        if result.checks and result.has_marks
    ]
    blocks = [*_em_dashes(plain), *_essays(plain)]
    return Section("Beside published figures", blocks, published.CAVEAT)


def _em_dashes(results: list[Result]) -> Iterator[Block]:
    own = [r for r in results if (r.marker, r.per) == ("em_dash", "chars")]
    rows: list[Dot | str] = []
    for index, prompt_set in enumerate(published.PROMPT_SETS):
        # Users' own prompts stand beside the general ones.
        here = [r for r in own if _known_set(r) == prompt_set]
        if here:
            rows += [f"{prompt_set.capitalize()} prompts", *_own_dots(here)]
            for model, figures in published.EM_DASHES.items():
                rate, share = figures[index]
                text = f"{rate:.2f}, in {share:.1%} of answers"
                rows.append(Dot(f"{model}, published", Estimate.exact(rate), text, "published"))
    if rows:
        yield DotPlot("Em dashes per 1,000 characters", rows)


def _known_set(result: Result) -> str:
    known = published.PROMPT_SETS
    return result.prompt_set if result.prompt_set in known else known[0]


def _own_dots(results: list[Result]) -> list[Dot]:
    """A rate test and a share test of the same answers make one row."""
    dots: dict[tuple[str | None, str], Dot] = {}
    for result in results:
        if rate := result.groups[0].rate:
            dot = Dot(f"This run: {verdicts.name(result)}", rate, spread(rate))
            dots.setdefault((result.conditions.get("prompts"), result.decoding), dot)
    return list(dots.values())


def _essays(results: list[Result]) -> Iterator[Block]:
    rows: list[list[str | Text]] = []
    for result in results:
        # The study counts em and en dashes together.
        marker = "dash" if result.marker == "any_dash" else result.marker
        rate = result.groups[0].rate
        if rate and result.per == "words" and marker in published.ESSAYS:
            theirs = [Text(f"{figure:.1f}", "published") for figure in published.ESSAYS[marker]]
            rows.append([verdicts.name(result), marker, spread(rate), *theirs])
    if rows:
        headings = [
            "test",
            "marker",
            "this run",
            *(f"{m}, published" for m in published.ESSAY_MODELS),
        ]
        yield Table(headings, rows, words=2, title="Marks per 1,000 words, against English essays")
