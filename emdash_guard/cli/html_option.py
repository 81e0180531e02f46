"""`--html FILE`, for the commands that can plot their findings."""

from pathlib import Path
from typing import Annotated

import typer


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
