"""`init`, `check`, `schema` and `report`: working with suites and runs, without a model."""

import json
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from emdash_guard import shipped
from emdash_guard.errors import EmdashError, InputError
from emdash_guard.report.blocks import printable


def init(
    folder: Annotated[Path, typer.Argument(help="Where to put them.")] = Path("suites"),
) -> None:
    """Copy the shipped suites into your repository. Files that exist are kept."""
    for source in sorted(shipped.SUITES.rglob("*.yaml")):
        target = folder / source.relative_to(shipped.SUITES)
        if target.exists():
            print(f"kept   {target}")
            continue
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        except OSError as error:
            raise InputError(f"cannot write {target}: {error.strerror}.") from error
        print(f"wrote  {target}")
    print(f"\nNext: pytest {folder}/ --model=YOUR_MODEL --emdash-quick")


def check(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Suite files or folders. Default: suites/")
    ] = None,
) -> None:
    """Check suites and their prompts for mistakes, without a model."""
    from emdash_guard.gate.cases import load_suite, suite_files

    failed = False
    for file in [file for path in paths or [Path("suites")] for file in suite_files(path)]:
        try:
            cases = load_suite(file)
        except EmdashError as error:
            print(printable(str(error)), file=sys.stderr)
            failed = True
            continue
        prompts = {prompt for case in cases for group in case.groups for prompt in group.prompts}
        print(f"{file}: ok (tests: {len(cases)}, prompts: {len(prompts)})")
        for note in dict.fromkeys(filter(None, (case.prompts_from for case in cases))):
            print(printable(f"  {note}"))
    if failed:
        raise typer.Exit(1)


def schema() -> None:
    """Print the JSON Schema of a suite, for editors."""
    from emdash_guard.gate.schema import Suite

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | Suite.model_json_schema(), indent=2))


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders, or their run.json files.")
    ],
) -> None:
    """Rebuild the report.html and report.md of stored runs."""
    from emdash_guard.gate.run_folder import read_run, run_file
    from emdash_guard.report.blocks import printable
    from emdash_guard.report.run.folder import write_reports

    stored = {run_file(path): read_run(path) for path in runs}
    for file, run in stored.items():
        for written in write_reports(file, run):
            typer.echo(printable(f"Wrote {written}"))
