"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys

import typer

from emdash_guard.cli.induce import induce
from emdash_guard.errors import EmdashError

app = typer.Typer(
    help="Gate, steer and inspect the style habits of language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(induce)


def main() -> None:
    try:
        app()
    except EmdashError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
