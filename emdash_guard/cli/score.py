"""`emdash-guard score`: count the marks in responses that already exist."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from emdash_guard.cli.response_options import (
    ByOption,
    CountingChoice,
    CountingOption,
    JsonOption,
    PatternOption,
    TextFieldOption,
    UnitChoice,
    WhereOption,
    WordsOption,
    chosen_markers,
    parse_where,
)


def score(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="Text, Markdown, JSON, JSONL, CSV or TSV files, or run folders."
        ),
    ],
    text_field: TextFieldOption = None,
    by: ByOption = None,
    where: WhereOption = None,
    counting: CountingOption = CountingChoice.prose,
    per: Annotated[
        list[UnitChoice] | None,
        typer.Option(
            case_sensitive=False,
            help="Show rates per 1,000 of this unit, not chars and words. Repeatable.",
        ),
    ] = None,
    words: WordsOption = None,
    pattern: PatternOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count dashes and other style markers in existing text."""
    from emdash_guard.analysis.score import Tally
    from emdash_guard.files.groups import grouped_responses
    from emdash_guard.markers.document import Document, Unit
    from emdash_guard.markers.morphemes import require_analyser
    from emdash_guard.report.score import print_scores, score_json, score_warnings

    always: list[Unit] = ["chars", "words"]
    asked: list[Unit] = [unit.value for unit in dict.fromkeys(per or ())]
    analyser = require_analyser() if "morphemes" in asked else None
    markers = chosen_markers(words, pattern)

    tallies: dict[str, Tally] = {}
    for name, response in grouped_responses(files, text_field, parse_where(where), by):
        if name not in tallies:
            tallies[name] = Tally(name, markers, always + asked)
        tallies[name].add(Document(response.answer, counting.value), response.reasoning)
    groups = list(tallies.values())

    if as_json:
        print(json.dumps(score_json(groups, counting.value, analyser), indent=2))
    else:
        print_scores(groups, asked or always, counting.value, analyser)
    for warning in score_warnings(groups):
        print(f"warning: {warning}", file=sys.stderr)
