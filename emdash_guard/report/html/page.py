"""Rendering a page as one file, which runs no script and loads nothing."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from emdash_guard import __version__
from emdash_guard.files.destination import require_own, write_report
from emdash_guard.report.blocks import Page
from emdash_guard.report.html.axes import dot_axis, line_axes
from emdash_guard.report.safe_text import printable

SIGNATURE = '<footer class="muted">emdash-guard '


def render_page(page: Page) -> str:
    sections = [section for section in page.sections if section.blocks]
    html = _template().render(page=page, sections=sections, version=__version__)
    return printable(html.replace("\r\n", "\n"))


def write_page(path: Path, page: Page) -> None:
    require_own(path, SIGNATURE)
    write_report(path, render_page(page))


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("emdash_guard.report.html"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"dot_axis": dot_axis, "line_axes": line_axes}
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment.get_template("page.html")
