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
    MarkersOption,
    PatternOption,
    PromptFieldOption,
    TextFieldOption,
    UnitChoice,
    WhereOption,
    WordsOption,
    chosen_markers,
)
from emdash_guard.cli.showing import show


def score(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Files of responses or logs, folders of them, plain text, or runs.",
        ),
    ],
    text_field: TextFieldOption = None,
    by: ByOption = None,
    prompt_field: PromptFieldOption = None,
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
    markers: MarkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count dashes and other style markers in existing text."""
    from emdash_guard.analysis.score import score_groups
    from emdash_guard.files.responses import grouped_responses
    from emdash_guard.markers.document import Unit
    from emdash_guard.markers.morphemes import require_analyser
    from emdash_guard.report.score import score_json, score_page, score_warnings

    always: list[Unit] = ["chars", "words"]
    asked: list[Unit] = [unit.value for unit in dict.fromkeys(per or ())]
    analyser = require_analyser() if "morphemes" in asked else None
    groups = score_groups(
        grouped_responses(files, text_field, where or (), by, prompt_field, with_skipped=True),
        chosen_markers(words, pattern, markers, files),
        always + asked,
        counting.value,
    )
    if as_json:
        print(json.dumps(score_json(groups, counting.value, analyser), indent=2))
    else:
        show(score_page(groups, asked or always, counting.value, analyser))
    for warning in score_warnings(groups):
        print(f"warning: {warning}", file=sys.stderr)
