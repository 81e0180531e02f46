"""The last sections of `evaluate`'s report, which compare a circuit with its controls."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from emdash_guard.harm.outcome import Evaluation, Outcome, Removal
from emdash_guard.report.blocks import (
    Block,
    Cell,
    Dot,
    DotPlot,
    Line,
    LinePlot,
    Section,
    Table,
    Text,
    cell,
    spread,
)
from emdash_guard.stats.intervals import Estimate

_NEURONS_SHOWN = 10
_RANKINGS_EXPLAINED = (
    "The rows that begin with 'top' mute the neurons that a simpler ranking picks for {marker}. "
    "A neuron's gap is how much more active it is at the mark than at the contrast, and its push "
    "is its direct effect on the mark's logit. Among the neurons with the largest gaps, the "
    "promoters are those that make the mark likelier, and the suppressors make it less likely."
)


def control_sections(evaluation: Evaluation) -> list[Section]:
    """There are none unless the controls were measured."""
    if not (evaluation.controls or evaluation.ladder):
        return []
    steered = [evaluation.circuit, *evaluation.controls]
    every = [evaluation.unsteered, *steered]
    removed = [(row.name, row.outcome, row.removal.suppression) for row in _rows(steered)]
    effects = [
        _outcomes_table([*every, *evaluation.ladder]),
        *_dots("Share of the marks removed", removed, ".0%"),
        *_dots(
            "Rise in perplexity on ordinary text",
            [(each.name, each, each.perplexity) for each in steered],
            "+.1%",
        ),
        *_dots(
            "Characters per response", [(each.name, each, each.length) for each in every], ".0f"
        ),
        *_notes(evaluation),
    ]
    intro = "Each control changes the model in another way, to show whether that would do as well."
    return [
        Section("Controls", effects, intro),
        Section("By the number of neurons", list(_by_size(evaluation))),
        Section("Substitutes", list(_substitutes(every))),
        Section("Each neuron alone", list(_neurons(evaluation))),
    ]


class _Row(NamedTuple):
    """One marker under one kind of steering."""

    name: str
    outcome: Outcome
    removal: Removal


def _rows(outcomes: Iterable[Outcome]) -> Iterator[_Row]:
    for outcome in outcomes:
        for removal in outcome.markers:
            suffix = f": {removal.marker}" if len(outcome.markers) > 1 else ""
            yield _Row(outcome.name + suffix, outcome, removal)


def _outcomes_table(outcomes: Sequence[Outcome]) -> Table:
    rows: list[list[Cell]] = [
        [
            Text(name, "strong" if outcome.name == "circuit" else "plain"),
            str(outcome.neurons or ""),
            str(removal.marks),
            cell(removal.suppression, ".0%"),
            cell(outcome.perplexity, "+.2%"),
            cell(outcome.kl, ".4f"),
            cell(outcome.length, ".0f"),
        ]
        for name, outcome, removal in _rows(outcomes)
    ]
    return Table(["steering", "size", "marks", "removed", "perplexity", "KL", "length"], rows)


def _dots(
    title: str, figures: Iterable[tuple[str, Outcome, Estimate | None]], spec: str
) -> Iterator[Block]:
    dots = [
        Dot(name, value, spread(value, spec), "plain" if outcome.name == "circuit" else "muted")
        for name, outcome, value in figures
        if value
    ]
    if dots:
        yield DotPlot(title, dots, percent=spec.endswith("%"))


def _notes(evaluation: Evaluation) -> Iterator[Block]:
    for each in (evaluation.unsteered, evaluation.circuit, *evaluation.controls):
        if each.unanswered:
            yield Text(f"{each.name}: {each.unanswered} responses hold no answer.", "unsure")
    if any(control.name.startswith("top") for control in evaluation.controls):
        yield Text(_RANKINGS_EXPLAINED.format(marker=evaluation.marker), "muted")


def _by_size(evaluation: Evaluation) -> Iterator[Block]:
    """The effect and the damage of the circuit's first neuron, its first two, and so on."""
    steps = [*evaluation.ladder, evaluation.circuit]
    figures = {
        f"Share of {removal.marker} removed": [step.markers[at].suppression for step in steps]
        for at, removal in enumerate(evaluation.circuit.markers)
    }
    figures["Rise in perplexity"] = [step.perplexity for step in steps]
    for title, values in figures.items():
        points = [(step.neurons, value) for step, value in zip(steps, values, strict=True) if value]
        if len(points) > 1:
            yield LinePlot(title, "neurons steered", [Line(title, points)], percent=True)


def _substitutes(outcomes: Sequence[Outcome]) -> Iterator[Block]:
    """A table for each marker that has substitutes."""
    for removals in zip(*(outcome.markers for outcome in outcomes), strict=True):
        if names := [name.replace("_", " ") for name in removals[0].substitutes]:
            rows = [
                [outcome.name, *(f"{n:,}" for n in (removal.marks, *removal.substitutes.values()))]
                for outcome, removal in zip(outcomes, removals, strict=True)
            ]
            yield Table(["steering", removals[0].marker.replace("_", " "), *names], rows)


def _neurons(evaluation: Evaluation) -> Iterator[Block]:
    strongest = sorted(evaluation.neurons, key=lambda each: each.effect.value)[:_NEURONS_SHOWN]
    if strongest:
        rows: list[list[Cell]] = [
            [each.neuron, f"{each.score:+.2f}", cell(each.effect, "+.2f")] for each in strongest
        ]
        change = f"change in the log-odds of {evaluation.marker}"
        yield Table(["strongest neurons", "gap x push", change], rows)
    if evaluation.correlation is not None:
        yield Text(
            f"Over all of the circuit's neurons, the rank correlation of these two columns is "
            f"{evaluation.correlation:+.2f}.",
            "muted",
        )
