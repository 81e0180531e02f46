"""The options that several commands share, and showing what a command found."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from platformdirs import user_cache_path

from emdash_guard.model import progress
from emdash_guard.model.request import Effort
from emdash_guard.report.blocks import printable

if TYPE_CHECKING:
    from emdash_guard.markers.marker import Marker
    from emdash_guard.report.blocks import Page

# Options and output that the commands which study a model share.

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


# The options of every command that reads and counts stored responses.


class CountingChoice(StrEnum):
    prose = "prose"
    literal = "literal"


class UnitChoice(StrEnum):
    chars = "chars"
    words = "words"
    morphemes = "morphemes"


TextFieldOption = Annotated[
    str | None,
    typer.Option(
        "--text-field", metavar="F", help="The field with the response, if that is unclear."
    ),
]
PromptFieldOption = Annotated[
    str | None,
    typer.Option(
        "--prompt-field", metavar="F", help="The field with the prompt, if that is unclear."
    ),
]
ByOption = Annotated[
    str | None, typer.Option("--by", metavar="F", help="Group by this field, not by file.")
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="F=V", help="Keep records whose field F is V. Repeatable."),
]
CountingOption = Annotated[
    CountingChoice,
    typer.Option(
        "--counting",
        case_sensitive=False,
        help="prose: as a reader would. literal: every code point, as the studies do.",
    ),
]
WordsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--words", metavar="A,B", help="Also count these words or phrases, together. Repeatable."
    ),
]
PatternOption = Annotated[
    list[str] | None,
    typer.Option("--pattern", metavar="REGEX", help="Also count this pattern. Repeatable."),
]
MarkersOption = Annotated[
    list[Path] | None,
    typer.Option("--markers", metavar="FILE", help="Also count this file's markers. Repeatable."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def chosen_markers(
    words: list[str] | None,
    patterns: list[str] | None,
    files: list[Path] | None = None,
    sources: Iterable[Path] = (),
) -> list["Marker"]:
    """The built-in markers, then those of any run among the sources, then the user's own.

    Of two with one name the later stands, so that every source is counted alike.
    """
    from emdash_guard.markers.built_in import with_built_in
    from emdash_guard.markers.marker import custom_marker
    from emdash_guard.records.responses import run_markers

    own: dict[str, Marker] = {}
    for paths in filter(None, [*map(run_markers, sources), files]):
        from emdash_guard.config.markers import read_markers

        own |= read_markers(*paths)
    typed = [custom_marker(f"words:{text}", words=text.split(",")) for text in words or ()]
    typed += [custom_marker(f"pattern:{text}", pattern=text) for text in patterns or ()]
    return list(with_built_in(own | {marker.name: marker for marker in typed}).values())


# Showing a command's findings: in the terminal or as JSON, and with `--html FILE`.


def _in_a_folder(path: Path | None) -> Path | None:
    """Checked first, so that a long run does not end with nowhere to write."""
    if path and not path.parent.is_dir():
        raise typer.BadParameter("its folder does not exist.")
    if path and path.suffix.casefold() not in (".html", ".htm"):
        raise typer.BadParameter("give a name that ends in .html.")
    if path and path.exists():
        from emdash_guard.files import require_own
        from emdash_guard.report.html import SIGNATURE

        require_own(path, SIGNATURE)
    return path


HtmlOption = Annotated[
    Path | None,
    typer.Option(
        "--html",
        metavar="FILE",
        dir_okay=False,
        writable=True,
        callback=_in_a_folder,
        help="Also write the findings, with plots, as one HTML page.",
    ),
]


def show(page: "Page", as_json: str | None = None, html: Path | None = None) -> None:
    from emdash_guard.report.terminal import print_page

    if as_json is None:
        print_page(page)
    else:
        typer.echo(as_json)
    if html:
        from emdash_guard.report.html import write_page

        write_page(html, page)
