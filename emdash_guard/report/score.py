"""What `emdash-guard score` prints."""

from collections.abc import Iterator, Sequence
from typing import Any

from emdash_guard.analysis.score import Score
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Counting, Unit
from emdash_guard.markers.marker import Marker
from emdash_guard.report.blocks import (
    Block,
    Page,
    Section,
    Table,
    Text,
    counted,
    first_few,
    printable,
)

JSON_FORMAT = 1


def score_json(groups: Sequence[Score], counting: Counting, analyser: str | None) -> dict[str, Any]:
    return {
        "format": JSON_FORMAT,
        "counting": counting,
        "analyser": analyser,
        "groups": [
            {
                "name": group.name,
                "read_from": ", ".join(group.read_from) or None,
                "responses": group.responses,
                "answered": group.answered,
                "empty": group.empty,
                "reasoning_only": group.reasoning_only,
                "failed": group.failed,
                "skipped": group.skipped,
                "other_languages": dict(group.languages.most_common()),
                "truncated": group.truncated,
                "garbled": group.garbled,
                **{str(unit): size for unit, size in group.sizes.items()},
                "markers": {marker.name: _marker_json(group, marker) for marker in group.markers},
            }
            for group in groups
        ],
    }


def _marker_json(group: Score, marker: Marker) -> dict[str, Any]:
    return {
        "count": group.count(marker),
        "responses": group.responses_with(marker),
        "share": group.share(marker),
        "rate": {unit: group.rate(marker, unit) for unit in group.sizes},
        "mean_rate": {unit: group.mean_rate(marker, unit) for unit in group.sizes},
        "by_word": group.by_word(marker),
        "english_only": marker.english_only,
    }


def score_page(
    groups: Sequence[Score], units: Sequence[Unit], counting: Counting, analyser: str | None
) -> Page:
    sections = [Section(g.name, list(_blocks(g, units)), _summary(g, units)) for g in groups]
    note = f"Counting: {counting}." + (f" Morphemes: {analyser}." if analyser else "")
    notes = [Text(line, "muted") for line in (*_legend(groups), note)]
    return Page("Scores", [*sections, Section("", notes)])


def _legend(groups: Sequence[Score]) -> list[str]:
    """What each marker of wording that was seen means. The names of punctuation say enough."""
    seen = {marker: None for group in groups for marker in group.markers if group.count(marker)}
    return [f"{one.name} is {one.description}." for one in seen if one.english_only]


def _blocks(group: Score, units: Sequence[Unit]) -> Iterator[Block]:
    if group.read_from:
        yield Text(f"Read from {', '.join(group.read_from)}")
    rows = [marker for marker in group.markers if _has_row(group, marker)]
    yield _table(group, rows, units)
    unseen = [marker.name for marker in group.markers if group.answered and marker not in rows]
    blind = [name for name in unseen if name in _english_only_markers(group)]
    if absent := [name for name in unseen if name not in blind]:
        yield Text(f"Not seen: {first_few(absent)}.", "muted")
    if blind:
        yield Text(f"Not seen in English: {', '.join(f'{name} *' for name in blind)}.", "muted")
    if _english_only_markers(group):
        yield Text(f"* This marker works only in English, and {_other_languages(group)}.", "unsure")
    for marker in group.markers:
        if words := [f"{word} {count:,}" for word, count in group.by_word(marker).items()]:
            yield Text(f"{marker.name}: {first_few(words)}")


def score_warnings(groups: Sequence[Score]) -> Iterator[str]:
    for group in groups:
        name = printable(group.name)
        if group.garbled:
            yield (
                f"{name}: {group.garbled:,} of {group.answered:,} answers look garbled, so their "
                f"dashes may be missed. The first holds {group.garbled_sign}."
            )
        if group.first_fault:
            failed = counted(group.failed, "request")
            yield f"{name}: {failed} failed. The first is at {printable(group.first_fault)}"
        if group.first_skipped:
            yield (
                f"{name}: Left out {counted(group.skipped, 'row')} with no reply. "
                f"The first is at {printable(group.first_skipped)}"
            )
        if unseen := _english_only_markers(group):
            yield (
                f"{name}: {_other_languages(group)}. These markers work only in English, so "
                f"their counts may be too low: {first_few(unseen)}."
            )
        if len(group.models) > 1:
            models = printable(", ".join(group.models.values()))
            yield (
                f"{name}: several models are counted together ({models}). "
                "To count each apart, add --by model."
            )
        if not group.answered:
            yield f"{name}: no response has an answer, so nothing was measured."
        elif not group.sizes["chars"]:
            yield f"{name}: the answers hold no prose. To count code too, add --counting literal."


def _english_only_markers(group: Score) -> list[str]:
    """The English-only markers, if some of the answers are in another language."""
    return [marker.name for marker in group.markers if marker.english_only and group.languages]


def _other_languages(group: Score) -> str:
    total, names = group.languages.total(), [name for name, _ in group.languages.most_common()]
    verb = "is" if total == 1 else "are"
    return f"{total:,} of {counted(group.answered, 'answer')} {verb} in {first_few(names)}"


def _summary(group: Score, units: Sequence[Unit]) -> str:
    summary = f"{group.responses:,} response{'' if group.responses == 1 else 's'}"
    numbers = {
        "cut short": group.truncated,
        "empty": group.empty - group.failed,
        "failed": group.failed,
        "reasoning only": group.reasoning_only,
    }
    if kinds := [f"{number:,} {kind}" for kind, number in numbers.items() if number]:
        summary += f" ({group.answered:,} answered, {', '.join(kinds)})"
    sizes = [f"{group.sizes[unit]:,} {unit}" for unit in units]
    skipped = [f"{counted(group.skipped, 'row')} with no reply"] if group.skipped else []
    return ", ".join([summary, *sizes, *skipped])


def _has_row(group: Score, marker: Marker) -> bool:
    """A zero gets a row only for the em dash, and for a marker that the user asked about."""
    is_own = marker is not BUILT_IN.get(marker.name)
    return bool(group.count(marker)) or is_own or marker.name == "em_dash"


def _table(group: Score, markers: Sequence[Marker], units: Sequence[Unit]) -> Table:
    rows = []
    for marker in markers:
        count, rates = group.count(marker), (_figure(group.rate(marker, u), ".3f") for u in units)
        name = f"{marker.name} *" if marker.name in _english_only_markers(group) else marker.name
        cells = name, f"{count:,}", *rates, _figure(group.share(marker), ".1%")
        rows.append([Text(text, "plain" if count else "muted") for text in cells])
    return Table(["marker", "count", *(f"per 1,000 {u}" for u in units), "share of answers"], rows)


def _figure(value: float | None, style: str) -> str:
    return "n/a" if value is None else format(value, style)
