"""`emdash-guard audit`: which marks preference or SFT data would teach."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from emdash_guard.cli.response_options import (
    CountingChoice,
    CountingOption,
    JsonOption,
    MarkersOption,
    PatternOption,
    PromptFieldOption,
    UnitChoice,
    WhereOption,
    WordsOption,
    chosen_markers,
)
from emdash_guard.cli.showing import show


def _text_option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def audit(
    source: Annotated[
        str,
        typer.Argument(
            metavar="PAIRS",
            help="A file of records, a folder of them, or a hub data set.",
        ),
    ],
    chosen: Annotated[str | None, _text_option("F", "The field with the preferred answer.")] = None,
    rejected: Annotated[str | None, _text_option("F", "The field with the other answer.")] = None,
    text_field: Annotated[str | None, _text_option("F", "Audit this field as SFT data.")] = None,
    by: Annotated[str | None, _text_option("F", "A table for each value of this field.")] = None,
    prompt_field: PromptFieldOption = None,
    where: WhereOption = None,
    split: Annotated[str | None, _text_option("NAME", "A data set's split, if not train.")] = None,
    config: Annotated[str | None, _text_option("NAME", "A data set's configuration.")] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after this many records.")
    ] = None,
    top: Annotated[
        int, typer.Option(metavar="N", min=0, max=1000, help="Records to list for each marker.")
    ] = 3,
    counting: CountingOption = CountingChoice.prose,
    per: Annotated[
        UnitChoice, typer.Option(case_sensitive=False, help="Rates per 1,000 of this.")
    ] = UnitChoice.words,
    words: WordsOption = None,
    pattern: PatternOption = None,
    markers: MarkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show which markers preference data favours, or how often SFT data uses them."""
    from emdash_guard.analysis.audit.auditing import AuditOptions, audit_records, named_fields
    from emdash_guard.analysis.audit.sources import read_source
    from emdash_guard.files.shapes import reply_fields
    from emdash_guard.report.audit import audit_json, audit_page

    options = AuditOptions(
        markers=chosen_markers(words, pattern, markers, [Path(source).expanduser()]),
        counting=counting.value,
        per=per.value,
        fields=named_fields(chosen, rejected, text_field),
        prompt_field=prompt_field,
        by=by,
        where=where or (),
        limit=limit,
        top=top,
    )
    records = read_source(source, reply_fields(*options.fields.values()), split, config)
    result = audit_records(source, records, options)
    show(audit_page(result), json.dumps(audit_json(result), indent=2) if as_json else None)
