"""Options and output that the commands which study a model share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_cache_path

from emdash_guard.model import progress
from emdash_guard.model.exchange import Effort
from emdash_guard.report.safe_text import printable

MODEL_HELP = "A hub id, a short name, a folder, an adapter or demo."
Model = Annotated[str, typer.Option(help=MODEL_HELP)]
CircuitFile = Annotated[str, typer.Option(help="A circuit file, or a shipped one's name.")]
OtherWeights = Annotated[
    bool, typer.Option("--other-weights", help="Accept a circuit that was mined on other weights.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, typer.Option(help="auto, float32 or bfloat16.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the model's own code, and the hub's.")
]
Prompts = Annotated[Path | None, typer.Option(help="Your own prompts, in place of the shipped.")]
OrdinaryText = Annotated[
    Path | None, typer.Option(help="Your own text to measure damage on, in place of the shipped.")
]
MaxTokens = Annotated[int, typer.Option(min=1, help="The length of each response.")]
AnswerTokens = Annotated[
    int | None, typer.Option(min=1, help="The length of each answer: 96, or as the circuit says.")
]
System = Annotated[str | None, typer.Option(help="A system prompt.")]
ReasoningEffort = Annotated[
    Effort | None,
    typer.Option(case_sensitive=False, help="By default, the mode that the model is served in."),
]
ReasoningTokens = Annotated[int | None, typer.Option(min=1, help="The length of its reasoning.")]
Cache = Annotated[
    Path | None, typer.Option(help="Where responses are kept. By default, your user cache.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def cache_in(folder: Path | None) -> Path:
    return folder or user_cache_path("emdash-guard")


@contextmanager
def narrating() -> Iterator[Callable[[str], None]]:
    """Show progress as timed lines on stderr, which read as well in a log as in a terminal."""
    started = time.monotonic()

    def show(line: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - started), 60)
        typer.echo(printable(f"[{minutes}:{seconds:02}] {line}"), err=True)

    with progress.listen(show):
        yield progress.announce
