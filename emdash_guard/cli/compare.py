"""`emdash-guard compare`: which markers change from one model or stage to the next."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from emdash_guard.cli.model_options import TrustRemoteCode, narrating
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
from emdash_guard.cli.showing import HtmlOption, show
from emdash_guard.errors import InputError
from emdash_guard.model.exchange import Effort

if TYPE_CHECKING:
    from emdash_guard.analysis.compare.generation import ModelSource
    from emdash_guard.files.responses import StoredResponse

    Staged = Iterator[tuple[str, StoredResponse]]


def _for_models(metavar: str, help: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="For models", **limits)


def compare(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="A B...", help="Models, run folders or response files, in order."),
    ],
    by: ByOption = None,
    groups: Annotated[
        str | None, typer.Option(metavar="A,B", help="The values of --by to compare, in order.")
    ] = None,
    pair_by: Annotated[
        str | None, typer.Option(metavar="F", help="The field that says which prompts match.")
    ] = None,
    text_field: TextFieldOption = None,
    prompt_field: PromptFieldOption = None,
    where: WhereOption = None,
    counting: CountingOption = CountingChoice.prose,
    per: Annotated[
        UnitChoice | None,
        typer.Option(
            case_sensitive=False,
            help="Rates per 1,000 of this. Unless given: words, or chars in Japanese and Chinese.",
        ),
    ] = None,
    words: WordsOption = None,
    pattern: PatternOption = None,
    markers: MarkersOption = None,
    every_step: Annotated[
        bool, typer.Option("--every-step", help="In a series, also print each step's table.")
    ] = False,
    as_json: JsonOption = False,
    html: HtmlOption = None,
    prompts: Annotated[Path | None, _for_models("FILE", "Ask these, not the essays.")] = None,
    samples: Annotated[int | None, _for_models("N", "Per prompt; 5 unless given.", min=1)] = None,
    max_tokens: Annotated[int | None, _for_models("N", "256 unless given.", min=1)] = None,
    reasoning_effort: Annotated[
        Effort | None, _for_models("MODE", "The model's own unless given.", case_sensitive=False)
    ] = None,
    cache: Annotated[Path | None, _for_models("DIR", "Where responses are kept.")] = None,
    device: Annotated[str | None, _for_models("NAME", "Such as cpu or cuda:1.")] = None,
    dtype: Annotated[str | None, _for_models("NAME", "Such as bfloat16.")] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Show which markers change from one model or training stage to the next."""
    from emdash_guard.analysis.compare.comparison import compare_stages
    from emdash_guard.analysis.compare.observations import Measure
    from emdash_guard.analysis.compare.sources import stored_path
    from emdash_guard.markers.morphemes import require_analyser
    from emdash_guard.report.compare import comparison_json, comparison_page

    if per == UnitChoice.morphemes:
        require_analyser()
    paths = [stored_path(source) for source in sources]
    counted = chosen_markers(words, pattern, markers, filter(None, paths))
    measure = Measure(counted, counting.value, per.value if per else None, pair_by)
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
    comparison = compare_stages(responses, measure, keep_order=groups is not None)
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
    from emdash_guard.analysis.compare.sources import grouped_stages
    from emdash_guard.files.responses import grouped_responses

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
    from emdash_guard.analysis.compare.generation import Generation, ModelSource
    from emdash_guard.analysis.compare.sources import stage_names
    from emdash_guard.backends.base import BackendSettings
    from emdash_guard.files.responses import read_responses

    if len(sources) < 2:
        raise InputError("name two or more things to compare, or split one file with --by FIELD.")
    asking = Generation(prompt_field=reading["prompt_field"], **generation)
    places = [
        path or ModelSource(BackendSettings(source, **placement), asking, reading["where"])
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

    from emdash_guard.report.safe_text import printable

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    with bar, narrating():
        task = bar.add_task(printable(name), total=None)
        return list(model.responses(lambda done, of: bar.update(task, completed=done, total=of)))
