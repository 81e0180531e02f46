"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from emdash_guard import __version__
from emdash_guard.cli.analysis import audit, compare, score
from emdash_guard.cli.circuits import mine
from emdash_guard.cli.discover import discover
from emdash_guard.cli.evaluate import evaluate
from emdash_guard.cli.export import export
from emdash_guard.cli.fix import fix
from emdash_guard.cli.gate import check, init, report, schema
from emdash_guard.cli.inspect import inspect
from emdash_guard.cli.serve import serve, verify
from emdash_guard.cli.studies import entropy, induce, patch, probe
from emdash_guard.errors import EmdashError
from emdash_guard.report.blocks import printable

_INTRODUCTION = """\
Find, test for and remove the style habits of language models, such as stock words
and the em dash.

For a model M, the usual loop has five steps:

1. Diagnose  emdash-guard discover --model M --suite habits.suite.yaml
2. Gate      pytest habits.suite.yaml --model=M --emdash-out=failed-run
3. Fix       emdash-guard fix --run failed-run --out fixed
4. Prove     pytest habits.suite.yaml --model=fixed
        and  emdash-guard evaluate --model fixed
5. Ship      emdash-guard export --model fixed --format gguf --out fix.gguf
         or  emdash-guard serve M --adapter plain=fixed

`emdash-guard fix --model M --out fixed` also works by itself. It finds the
habits, removes them with a small adapter, and checks that this did no harm.
"""

# `--help` lists the commands under these headings, in this order.
_COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "1. Diagnose: find a model's habits": (discover, score, compare, audit),
    "2. Gate: test a release with pytest": (init, check, schema, report),
    "3. Fix: remove habits with an adapter, or with a few neurons": (fix, mine, inspect),
    "4. Prove: check that an edit did no harm": (evaluate,),
    "5. Ship: export or serve the steered model": (export, serve, verify),
    "Research: study how a habit arises": (induce, probe, patch, entropy),
}


class _Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_flag_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


class _Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_flag_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


def _hide_flag_types(parameters: list[Any]) -> None:
    """Typer would print `--json <bool>`, which reads as if the flag took a value."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""


def _print_version(is_given: bool) -> None:
    if is_given:
        typer.echo(f"emdash-guard {__version__}")
        raise typer.Exit


app = typer.Typer(
    cls=_Group,
    help=_INTRODUCTION,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for heading, commands in _COMMANDS.items():
    for command in commands:
        app.command(cls=_Command, rich_help_panel=heading)(command)


@app.callback()
def _global_options(
    _version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    # A model's text may hold characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except EmdashError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
