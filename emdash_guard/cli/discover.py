"""`discover`: finding a model's habits."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from emdash_guard.cli.options import (
    Json,
    MarkersOption,
    PromptFieldOption,
    TextFieldOption,
    WhereOption,
    chosen_markers,
    show,
)
from emdash_guard.errors import InputError

if TYPE_CHECKING:
    from emdash_guard.analysis.discover.corpus import AnswerSet


def discover(
    responses: Annotated[
        Path, typer.Argument(metavar="RESPONSES", help="A file of responses, or a run folder.")
    ],
    against: Annotated[
        Path | None,
        typer.Option(
            metavar="REFERENCE",
            help="The text to compare with, such as the last release's answers to the same "
            "prompts, or human writing. The default is ordinary English.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the habits as a markers file.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the file that --out names, if it exists.")
    ] = False,
    text_field: TextFieldOption = None,
    prompt_field: PromptFieldOption = None,
    where: WhereOption = None,
    against_where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=VALUE",
            help="Like --where, but for the reference, which otherwise uses --where. "
            "You can repeat this option.",
        ),
    ] = None,
    markers: MarkersOption = None,
    as_json: Json = False,
) -> None:
    """Find the words, phrases, openings, endings and punctuation that a model overuses."""
    from emdash_guard.analysis.discover import habits
    from emdash_guard.analysis.discover.corpus import PromptAndAnswer
    from emdash_guard.files import check_new_file, write_file
    from emdash_guard.records.responses import read_responses, responses_file
    from emdash_guard.report import discover as report

    if against_where and not against:
        raise InputError("--against-where selects from a reference. Name one with --against.")
    sources = [responses, against] if against else [responses]
    if force and not out:
        raise InputError("--force replaces the file that --out names, and none is named.")
    if out:
        check_new_file(out, force=force, inputs=map(responses_file, sources))
    fields: list[dict[str, None]] = [{} for _ in sources]

    def read(side: int, conditions: list[str] | None) -> Iterator[PromptAndAnswer]:
        for row in read_responses(sources[side], text_field, conditions or (), prompt_field):
            fields[side][row.read_from] = None
            yield row.prompt, row.answer, row.truncated

    known = chosen_markers(None, None, markers, sources)
    found = habits.discover(
        read(0, where), read(1, against_where or where) if against else None, known
    )
    for source, side in zip(sources, found.corpus.sides, strict=True):
        _require_answers(source, side)

    names = [str(source) for source in sources]
    read_from = [", ".join(filter(None, side)) for side in fields]
    if out:
        check_new_file(out, force=force)  # it may have appeared in the meantime
        write_file(out, report.discovery_yaml(found, names))
    if as_json:
        print(json.dumps(report.discovery_json(found, read_from), indent=2))
        if not (found.habits or found.enough_evidence):
            print(f"warning: {report.conclusion(found)}", file=sys.stderr)
    else:
        show(report.discovery_page(found, names, read_from))
    if out:
        print(f"Wrote {out}.", file=sys.stderr)


def _require_answers(source: Path, side: "AnswerSet") -> None:
    if side.foreign and not side.answers:
        raise InputError(
            f"{source}: text in {side.foreign_languages} needs a reference. "
            "Name one with --against."
        )
    if not (side.answers or side.unmatched):
        raise InputError(f"{source}: no response has any prose to compare.")
