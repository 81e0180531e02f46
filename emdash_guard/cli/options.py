"""What several commands share: their common options, and how they show progress and results."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer
from platformdirs import user_cache_path

from emdash_guard.errors import InputError
from emdash_guard.model import progress
from emdash_guard.model.request import Effort
from emdash_guard.report.blocks import printable

if TYPE_CHECKING:
    from emdash_guard.markers.marker import Marker
    from emdash_guard.report.blocks import Page

# The options of the commands that load a model.

MODEL_HELP = (
    "A Hugging Face id, a short name such as phi-4, a folder that holds a model or an adapter, "
    "or demo."
)
Model = Annotated[str, typer.Option("--model", metavar="MODEL", help=MODEL_HELP)]
CircuitFile = Annotated[
    str,
    typer.Option(
        metavar="FILE", help="A circuit file, or the name of a shipped circuit, such as demo."
    ),
]
OtherWeights = Annotated[
    bool,
    typer.Option(
        "--other-weights", help="Use the circuit even if it was mined on different weights."
    ),
]
Device = Annotated[
    str, typer.Option(metavar="NAME", help="Where the model runs: auto, cpu, cuda or cuda:N.")
]
Dtype = Annotated[
    str, typer.Option(metavar="NAME", help="The weights' precision: auto, float32 or bfloat16.")
]
TrustRemoteCode = Annotated[
    bool,
    typer.Option(
        "--trust-remote-code",
        help="Allow the Python code that comes with the model, and kernels from the hub, to run.",
    ),
]
Prompts = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use these prompts instead of the shipped ones.")
]
OrdinaryText = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Measure the damage on this text instead of the shipped text."
    ),
]
Budget = Annotated[
    str | None,
    typer.Option(
        metavar="SHARE",
        help="The most that perplexity may rise, and the largest KL divergence, on any kind of "
        "ordinary text, such as 0.5%. By default, an edit may change the model as much as 6-bit "
        "quantisation does.",
    ),
]
Questions = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE",
        help="Also ask your own questions, each with its expected answer. You can repeat this "
        "option.",
    ),
]
MaxTokens = Annotated[
    int, typer.Option(metavar="N", min=1, help="The most tokens in each response.")
]
AnswerTokens = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        help="The most tokens in each answer. It is 96 unless a fix, a circuit or a run sets it.",
    ),
]
System = Annotated[
    str | None, typer.Option(metavar="TEXT", help="A system prompt to give the model.")
]
ReasoningEffort = Annotated[
    Effort | None,
    typer.Option(
        metavar="MODE",
        case_sensitive=False,
        help=f"How much the model reasons before it answers: {', '.join(get_args(Effort))}. "
        "The model's own default applies, unless a fix, a circuit or a run sets the mode.",
    ),
]
ReasoningTokens = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="The most tokens of reasoning in a response.")
]
Cache = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Where to cache responses. The default is your user cache folder."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]


def cache_in(folder: Path | None) -> Path:
    return folder or user_cache_path("emdash-guard")


def share_of(flag: str, typed: str) -> float:
    try:
        value = float(typed.removesuffix("%")) / (100 if typed.endswith("%") else 1)
    except ValueError:
        value = 0
    if not 0 < value <= 1:
        raise InputError(f"{flag} takes a share above 0, like 2% or 0.02, not '{typed}'.")
    return value


def use_huge_pages() -> None:
    """Logits are large and short-lived. Huge pages halve the cost of each on a Linux CPU."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def returning_memory() -> Iterator[None]:
    """Give freed memory back to Linux each second. glibc would keep gigabytes between tensors."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    ended = threading.Event()

    def work() -> None:
        while trim and not ended.wait(1):
            trim(0)

    threading.Thread(target=work, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


@contextmanager
def narrating() -> Iterator[Callable[[str], None]]:
    """Show progress as timed lines on stderr, which read as well in a log as in a terminal."""
    started = time.monotonic()

    def show(line: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - started), 60)
        typer.echo(printable(f"[{minutes}:{seconds:02}] {line}"), err=True)

    with progress.listen(show):
        yield progress.announce


# The options of the commands that count marks in files of responses.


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
        "--text-field",
        metavar="FIELD",
        help="The field that holds the response, if it is not found automatically.",
    ),
]
PromptFieldOption = Annotated[
    str | None,
    typer.Option(
        "--prompt-field",
        metavar="FIELD",
        help="The field that holds the prompt, if it is not found automatically.",
    ),
]
ByOption = Annotated[
    str | None,
    typer.Option(
        "--by", metavar="FIELD", help="Group the responses by this field instead of by file."
    ),
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option(
        "--where",
        metavar="FIELD=VALUE",
        help="Use only the records that match. You can repeat this option.",
    ),
]
CountingOption = Annotated[
    CountingChoice,
    typer.Option(
        "--counting",
        metavar="MODE",
        case_sensitive=False,
        help="prose skips code, links and dashes in ranges such as 1990–1995. "
        "literal counts every matching character.",
    ),
]
WordsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--words",
        metavar="A,B",
        help="Also count these words or phrases, as one marker. You can repeat this option.",
    ),
]
PatternOption = Annotated[
    list[str] | None,
    typer.Option(
        "--pattern",
        metavar="REGEX",
        help="Also count this regular expression. You can repeat this option.",
    ),
]
MarkersOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--markers",
        metavar="FILE",
        help="Also count the markers that this file defines. You can repeat this option.",
    ),
]


def chosen_markers(
    words: list[str] | None,
    patterns: list[str] | None,
    files: list[Path] | None = None,
    sources: Iterable[Path] = (),
) -> list["Marker"]:
    """The markers to count: the built-in ones, those saved in any run folder, and the user's own.

    If two have the same name, the later one is used, so that all sources are counted the same way.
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


# Showing a command's results in the terminal, as JSON, as an HTML page or in Markdown.


def _check_report_path(path: Path, suffixes: tuple[str, ...], signature: str) -> None:
    """This runs before the command, so that a long run does not end with nowhere to write."""
    from emdash_guard.files import require_own, require_writable

    if not path.parent.is_dir():
        raise typer.BadParameter("its folder does not exist.")
    if path.suffix.casefold() not in suffixes:
        raise typer.BadParameter(f"give a name that ends in {suffixes[0]}.")
    require_own(path, signature)
    require_writable(path.parent)


def _check_html_path(path: Path | None) -> Path | None:
    if path:
        from emdash_guard.report.html import SIGNATURE

        _check_report_path(path, (".html", ".htm"), SIGNATURE)
    return path


def _check_markdown_path(path: Path | None) -> Path | None:
    if path:
        from emdash_guard.report.markdown import SIGNATURE

        _check_report_path(path, (".md", ".markdown"), SIGNATURE)
    return path


HtmlOption = Annotated[
    Path | None,
    typer.Option(
        "--html",
        metavar="FILE",
        dir_okay=False,
        writable=True,
        callback=_check_html_path,
        help="Also write the results, with plots, to this HTML file.",
    ),
]
MarkdownOption = Annotated[
    Path | None,
    typer.Option(
        "--markdown",
        metavar="FILE",
        dir_okay=False,
        writable=True,
        callback=_check_markdown_path,
        help="Also write the results to this Markdown file, which fits a pull request.",
    ),
]


def show(
    page: "Page", as_json: str | None = None, html: Path | None = None, markdown: Path | None = None
) -> None:
    from emdash_guard.report.terminal import print_page

    if as_json is None:
        print_page(page)
    else:
        typer.echo(as_json)
    if html:
        from emdash_guard.report.html import write_page

        write_page(html, page)
    if markdown:
        from emdash_guard.report.markdown import write_markdown

        write_markdown(markdown, page)
