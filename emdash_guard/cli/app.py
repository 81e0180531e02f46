"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import sys

import typer

from emdash_guard.cli.analysis import audit, compare, discover, score
from emdash_guard.cli.circuits import evaluate, export, mine
from emdash_guard.cli.gate import check, init, report, schema
from emdash_guard.cli.inspect import inspect
from emdash_guard.cli.serve import serve, verify
from emdash_guard.cli.studies import entropy, induce, patch, probe
from emdash_guard.errors import EmdashError
from emdash_guard.report.blocks import printable

app = typer.Typer(
    help="Gate, steer and inspect the style habits of language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(init)
app.command()(check)
app.command()(schema)
app.command()(report)
app.command()(score)
app.command()(discover)
app.command()(compare)
app.command()(audit)
app.command()(induce)
app.command()(mine)
app.command()(evaluate)
app.command()(export)
app.command()(probe)
app.command()(patch)
app.command()(entropy)
app.command()(serve)
app.command()(verify)
app.command()(inspect)


def main() -> None:
    # A model's text may hold characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except EmdashError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
