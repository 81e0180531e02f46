"""`score`, `compare` and `audit`: counting habits in responses."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from emdash_guard.cli.options import (
    ByOption,
    CountingChoice,
    CountingOption,
    HtmlOption,
    Json,
    MarkersOption,
    PatternOption,
    PromptFieldOption,
    TextFieldOption,
    TrustRemoteCode,
    UnitChoice,
    WhereOption,
    WordsOption,
    chosen_markers,
    narrating,
    show,
)
from emdash_guard.errors import InputError
from emdash_guard.model.request import Effort
from emdash_guard.report.blocks import counted, printable

if TYPE_CHECKING:
    from emdash_guard.analysis.compare.sides import ModelSource
    from emdash_guard.records.replies import StoredResponse

    Staged = Iterator[tuple[str, StoredResponse]]


def score(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Files of responses, logs or plain text, folders of them, or run folders.",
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
            help="Show rates per 1,000 of this unit. The default is chars and words. "
            "You can repeat this option.",
        ),
    ] = None,
    words: WordsOption = None,
    pattern: PatternOption = None,
    markers: MarkersOption = None,
    rows: Annotated[
        Path | None,
        typer.Option(
            metavar="OUT.jsonl",
            help="Also write each row of the input to this file, with the counts of its replies.",
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the file that --rows names, if it exists.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Count dashes and other style markers in existing text."""
    from emdash_guard.analysis.rows import writing_rows
    from emdash_guard.analysis.score import score_groups
    from emdash_guard.markers.document import Unit
    from emdash_guard.markers.sizes import require_analyser
    from emdash_guard.records.responses import grouped_responses
    from emdash_guard.report.score import score_json, score_page, score_warnings

    if force and not rows:
        raise InputError("--force replaces the file that --rows names, and none is named.")
    always: list[Unit] = ["chars", "words"]
    asked: list[Unit] = [unit.value for unit in dict.fromkeys(per or ())]
    analyser = require_analyser() if "morphemes" in asked else None
    chosen, units = chosen_markers(words, pattern, markers, files), always + asked
    responses = grouped_responses(
        files, text_field, where or (), by, prompt_field, with_skipped=True, with_repeats=bool(rows)
    )
    if rows:
        with writing_rows(
            rows, files, chosen, units, text_field=text_field, has_where=bool(where), force=force
        ) as written:
            groups = score_groups(responses, chosen, units, counting.value, written.add)
    else:
        groups = score_groups(responses, chosen, units, counting.value)
    if as_json:
        print(json.dumps(score_json(groups, counting.value, analyser), indent=2))
    else:
        show(score_page(groups, asked or always, counting.value, analyser))
    for warning in score_warnings(groups):
        print(f"warning: {warning}", file=sys.stderr)
    if rows:
        kinds = ", ".join(f"{n:,} {status}" for status, n in written.statuses.most_common())
        line = f"Wrote {counted(written.statuses.total(), 'row')} to {rows} ({kinds})."
        print(printable(f"{line} The counts are in the field '{written.field}'."), file=sys.stderr)


def _for_models(metavar: str, help: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="For models", **limits)


def compare(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="A B...",
            help="The models, run folders or files of responses to compare, in order.",
        ),
    ],
    by: ByOption = None,
    groups: Annotated[
        str | None, typer.Option(metavar="A,B", help="The values of --by to compare, in order.")
    ] = None,
    pair_by: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="Match prompts by this field, and not by their text."),
    ] = None,
    text_field: TextFieldOption = None,
    prompt_field: PromptFieldOption = None,
    where: WhereOption = None,
    counting: CountingOption = CountingChoice.prose,
    per: Annotated[
        UnitChoice | None,
        typer.Option(
            case_sensitive=False,
            help="Show rates per 1,000 of this unit. The default is words, or chars in Japanese, "
            "Chinese and Thai.",
        ),
    ] = None,
    words: WordsOption = None,
    pattern: PatternOption = None,
    markers: MarkersOption = None,
    every_step: Annotated[
        bool,
        typer.Option(
            "--every-step", help="With four or more stages, also print a table for each step."
        ),
    ] = False,
    as_json: Json = False,
    html: HtmlOption = None,
    prompts: Annotated[
        Path | None, _for_models("FILE", "Use these prompts, and not the built-in essay prompts.")
    ] = None,
    samples: Annotated[
        int | None,
        _for_models("N", "How many answers to sample for each prompt. The default is 5.", min=1),
    ] = None,
    max_tokens: Annotated[
        int | None, _for_models("N", "The most tokens in an answer. The default is 256.", min=1)
    ] = None,
    reasoning_effort: Annotated[
        Effort | None,
        _for_models(
            "MODE",
            "How much the model reasons. The default is the model's own mode.",
            case_sensitive=False,
        ),
    ] = None,
    cache: Annotated[
        Path | None, _for_models("DIR", "The folder in which generated responses are kept.")
    ] = None,
    device: Annotated[
        str | None, _for_models("NAME", "The device to run on, such as cpu or cuda:1.")
    ] = None,
    dtype: Annotated[
        str | None, _for_models("NAME", "The type to load the weights in, such as bfloat16.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Show which markers change from one model or training stage to the next."""
    from emdash_guard.analysis.compare.comparison import compare_stages
    from emdash_guard.analysis.compare.counts import CountOptions
    from emdash_guard.analysis.compare.sides import stored_path
    from emdash_guard.markers.sizes import require_analyser
    from emdash_guard.report.compare import comparison_json, comparison_page

    if per == UnitChoice.morphemes:
        require_analyser()
    paths = [stored_path(source) for source in sources]
    counted = chosen_markers(words, pattern, markers, filter(None, paths))
    options = CountOptions(counted, counting.value, per.value if per else None, pair_by)
    reading = {"text_field": text_field, "prompt_field": prompt_field, "where": where or ()}
    generation = _given(
        prompts=prompts,
        samples=samples,
        max_tokens=max_tokens,
        reasoning_effort=reasoning_effort,
        cache=cache,
    )
    placement = _given(device=device, dtype=dtype, trust_remote_code=trust_remote_code or None)
    if all(paths) and (unused := [*generation, *placement]):
        raise InputError(f"--{unused[0].replace('_', '-')} is for models, and none is named.")
    if text_field and not any(paths):
        raise InputError("--text-field is for files, and none is named.")
    if by is not None or groups is not None:
        responses = _groups(paths, reading, by, groups)
    else:
        responses = _stages(sources, paths, reading, generation, placement)
    comparison = compare_stages(responses, options, keep_order=groups is not None)
    data = json.dumps(comparison_json(comparison), indent=2) if as_json else None
    show(comparison_page(comparison, every_step=every_step), data, html)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _groups(
    paths: list[Path | None],
    reading: dict[str, Any],
    by: str | None,
    groups: str | None,
) -> "Staged":
    from emdash_guard.analysis.compare.sides import grouped_stages
    from emdash_guard.records.responses import grouped_responses

    if by is None:
        raise InputError("--groups needs --by, to name the field that holds them.")
    if not all(paths):
        raise InputError("--by splits files and run folders into groups, and cannot split a model.")
    names = [name.strip() for name in (groups or "").split(",") if name.strip()]
    return grouped_stages(
        partial(grouped_responses, list(filter(None, paths)), by=by, **reading), by, names
    )


def _stages(
    sources: list[str],
    paths: list[Path | None],
    reading: dict[str, Any],
    generation: dict[str, Any],
    placement: dict[str, Any],
) -> "Staged":
    from emdash_guard.analysis.compare.sides import Generation, ModelSource, stage_names
    from emdash_guard.backends.base import BackendSettings
    from emdash_guard.records.responses import read_responses

    if len(sources) < 2:
        raise InputError("name two or more things to compare, or split one file with --by FIELD.")
    settings = Generation(prompt_field=reading["prompt_field"], **generation)
    places = [
        path or ModelSource(BackendSettings(source, **placement), settings, reading["where"])
        for source, path in zip(sources, paths, strict=True)
    ]
    for name, place in zip(stage_names(sources), places, strict=True):
        read = (
            read_responses(place, **reading) if isinstance(place, Path) else _generate(name, place)
        )
        yield from ((name, response) for response in read)


def _generate(name: str, model: "ModelSource") -> list["StoredResponse"]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    from emdash_guard.report.blocks import printable

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    with bar, narrating():
        task = bar.add_task(printable(name), total=None)
        return list(model.responses(lambda done, of: bar.update(task, completed=done, total=of)))


def _text_option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def audit(
    source: Annotated[
        str,
        typer.Argument(
            metavar="PAIRS",
            help="Preference or SFT data: a file, a folder, or a data set on the Hugging Face hub.",
        ),
    ],
    chosen: Annotated[
        str | None, _text_option("FIELD", "The field with the preferred answer.")
    ] = None,
    rejected: Annotated[
        str | None, _text_option("FIELD", "The field with the rejected answer.")
    ] = None,
    text_field: Annotated[
        str | None, _text_option("FIELD", "Audit this field as SFT data.")
    ] = None,
    by: Annotated[
        str | None, _text_option("FIELD", "Print a table for each value of this field.")
    ] = None,
    prompt_field: PromptFieldOption = None,
    where: WhereOption = None,
    split: Annotated[
        str | None, _text_option("NAME", "The data set's split. The default is train.")
    ] = None,
    config: Annotated[str | None, _text_option("NAME", "The data set's configuration.")] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after this many records.")
    ] = None,
    top: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=0,
            max=1000,
            help="How many of the records that add most to each marker to list.",
        ),
    ] = 3,
    counting: CountingOption = CountingChoice.prose,
    per: Annotated[
        UnitChoice, typer.Option(case_sensitive=False, help="Show rates per 1,000 of this unit.")
    ] = UnitChoice.words,
    words: WordsOption = None,
    pattern: PatternOption = None,
    markers: MarkersOption = None,
    as_json: Json = False,
) -> None:
    """Show which markers preference data favours, or how often SFT data uses them."""
    from emdash_guard.analysis.audit import AuditOptions, audit_records, named_fields, read_source
    from emdash_guard.records.fields import reply_fields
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
