"""Showing a command's findings: in the terminal or as JSON, and with `--html FILE`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from emdash_guard.report.blocks import Page


def _in_a_folder(path: Path | None) -> Path | None:
    """Checked first, so that a long run does not end with nowhere to write."""
    if path and not path.parent.is_dir():
        raise typer.BadParameter("its folder does not exist.")
    if path and path.suffix.casefold() not in (".html", ".htm"):
        raise typer.BadParameter("give a name that ends in .html.")
    if path and path.exists():
        from emdash_guard.files.destination import require_own
        from emdash_guard.report.html.page import SIGNATURE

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
        from emdash_guard.report.html.page import write_page

        write_page(html, page)
