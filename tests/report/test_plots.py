import math
import re

import pytest
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.report.blocks import Dot, DotPlot, Line, LinePlot, Page, Section
from emdash_guard.report.html import Axis, line_axes, render_page
from emdash_guard.report.studies import patch_page
from emdash_guard.stats.intervals import Estimate
from emdash_guard.studies.patch import LayerEffect, Patching, Shift
from tests.support.gate_runs import CLEAN, DASHED, prompts, recording


def drawn(block):
    return render_page(Page("", [Section("", [block])])).partition("<main>")[2]


@pytest.mark.parametrize(("low", "high"), [(0, 0), (0, 0.3), (-0.07, 12), (0, 1e-9), (3, 3)])
def test_an_axis_covers_its_range_with_few_ticks(low, high):
    axis = Axis.over(low, high)
    assert axis.low <= low <= high <= axis.high * (1 + 1e-9)
    assert 2 <= len(axis.ticks) <= 9


def test_a_dot_its_interval_and_its_bound_stand_where_their_values_are():
    html = drawn(DotPlot("", [Dot("a", Estimate(2, 1, 3), "", ticks=[("bound", 5)])]))
    assert '<circle cx="40.0%"' in html
    assert 'class="interval" x1="20.0%" x2="60.0%"' in html
    assert 'class="bound" x1="100.0%"' in html


def test_unbounded_and_missing_figures_stay_on_the_plot():
    odd = [
        Estimate(1, -math.inf, math.inf),
        Estimate(math.inf, 2, math.inf),
        Estimate.exact(math.nan),
    ]
    dots = DotPlot("", [Dot("", estimate, "") for estimate in odd])
    lines = LinePlot("", "", [Line("", list(enumerate(odd))), Line("", [])])
    assert not re.search(r'="[^"]*(inf|nan)', drawn(dots) + drawn(lines))


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["base", "sft", "dpo"], ["base", "sft", "dpo"]),
        (["runs/v2/step-0.jsonl", "runs/v2/step-173.jsonl"], ["0", "173"]),
        (["org/base", "org/tuned"], ["base", "tuned"]),
        ([f"step-{n}000" for n in range(1, 21)], [f"{n}000" for n in range(1, 21, 3)]),
        (["a-very-long-name-of-a-model", "b1"], ["…-of-a-model", "b1"]),
    ],
)
def test_the_names_of_stages_fit_under_a_plot(names, labels):
    x, _ = line_axes(LinePlot("", "", [], x_names=names))
    assert [label for _, label in x.ticks] == labels


def test_compare_writes_a_page(tmp_path):
    stages = {"base": CLEAN, "sft": CLEAN, "dpo": DASHED}
    files = [
        str(recording(tmp_path, dict.fromkeys(prompts(12), answer), f"{name}.jsonl"))
        for name, answer in stages.items()
    ]
    page = tmp_path / "page.html"
    assert CliRunner().invoke(app, ["compare", *files, "--html", str(page)]).exit_code == 0
    for words in ("em_dash rose from", "By stage", "<polyline"):
        assert words in page.read_text(encoding="utf-8")
    for refused in (files[0], str(tmp_path / "nowhere/page.html")):
        assert CliRunner().invoke(app, ["compare", *files, "--html", refused]).exit_code == 2


@pytest.mark.parametrize("share", [Estimate(0.5, 0.4, 0.6), None])
def test_patching_shows_shares_only_where_it_has_them(share):
    shift = Shift(plain=1, instructed=0, change=Estimate(-1, -2, 0))
    found = Patching(
        model="demo",
        marker="em_dash",
        contrast="comma",
        instruction="Stop.",
        contexts=5,
        log_odds=shift,
        probability=shift,
        dial=None,
        layers=[LayerEffect(layer=0, change=shift.change, share=share)],
        halfway=None,
        circuit_layers=[],
        upstream=[],
        notes=[],
    )
    html = render_page(patch_page(found))
    assert ("share of the effect" in html, "█" * 10 + "·" * 10 in html) == (bool(share),) * 2
