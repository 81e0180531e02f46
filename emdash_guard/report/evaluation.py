"""The report of `emdash-guard evaluate`: every effect beside its damage."""

from collections.abc import Callable, Iterator, Sequence

from emdash_guard.files.markers import carried_markers
from emdash_guard.markers.built_in import with_built_in
from emdash_guard.mining.outcome import Evaluation, Outcome
from emdash_guard.report.blocks import (
    Block,
    Cell,
    Dot,
    DotPlot,
    Line,
    LinePlot,
    Page,
    Section,
    Table,
    Text,
    spread,
)
from emdash_guard.report.cells import cell
from emdash_guard.report.mined import before_and_after, damage_lines, effect_lines
from emdash_guard.stats.intervals import Estimate

_NEURONS_SHOWN = 10
Pick = Callable[[Outcome], Estimate | None]


def evaluation_page(evaluation: Evaluation) -> Page:
    steered = [evaluation.circuit, *evaluation.controls]
    effects = [
        _outcomes([evaluation.unsteered, *steered, *evaluation.ladder]),
        *_dots("Share of the marks removed", _by_marker(steered), lambda o: o.suppression, ".0%"),
        *_dots("Rise in perplexity on ordinary text", steered, lambda o: o.perplexity, "+.1%"),
        *_dots(
            "Characters a response", [evaluation.unsteered, *steered], lambda o: o.length, ".0f"
        ),
        *_notes(evaluation),
    ]
    has_substitutes = bool(evaluation.controls and evaluation.circuit.substitutes)
    intro = (
        f"On {evaluation.responses:,} held-out responses of {evaluation.model} and "
        f"{evaluation.passages:,} held-out passages, with 95% intervals."
    )
    sections = [
        Section("Effect and damage", effects, intro),
        Section("The circuit", list(_circuit(evaluation))),
        Section("By the number of neurons", list(_ladder(evaluation))),
        Section("Substitutes", [_substitutes([evaluation.unsteered, *steered])] * has_substitutes),
        Section("Each neuron alone", list(_neurons(evaluation))),
        Section("Responses", list(_examples(evaluation))),
    ]
    return Page(f"A circuit on {evaluation.model}", sections, _headline(evaluation))


def _headline(evaluation: Evaluation) -> Text:
    circuit = evaluation.circuit
    removed = {each.marker: each.suppression for each in circuit.markers}
    effects = [
        f"{marker} falls by {spread(fall, '.1%')}" if fall else f"{marker} had no fall to measure"
        for marker, fall in (removed or {evaluation.marker: circuit.suppression}).items()
    ]
    costs = [f"by {circuit.perplexity.value:+.2%}"] if circuit.perplexity else []
    if circuit.damage and len(circuit.damage.kinds) > 1:
        worst = circuit.damage.worst_by_perplexity.perplexity.value
        costs.append(f"by {worst:+.2%} on the worst kind of text")
    cost = f" Perplexity changes {', and '.join(costs)}." if costs else ""
    return Text(f"With this circuit, {'; '.join(effects)}.{cost}")


def _by_marker(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """An outcome's own figures are its first marker's, which must not speak for the rest."""
    if len(outcomes[0].markers) < 2:
        return list(outcomes)
    return [
        each.model_copy(update=vars(removal) | {"name": f"{each.name}: {removal.marker}"})
        for each in outcomes
        for removal in each.markers
    ]


def _is_circuit(outcome: Outcome) -> bool:
    """With or without the marker that `_by_marker` adds to its name."""
    return outcome.name.partition(":")[0] == "circuit"


def _outcomes(outcomes: Sequence[Outcome]) -> Table:
    rows: list[list[Cell]] = [
        [
            Text(each.name, "strong" if _is_circuit(each) else "plain"),
            str(each.neurons or ""),
            str(each.marks),
            cell(each.suppression, ".0%"),
            cell(each.perplexity, "+.2%"),
            cell(each.kl, ".4f"),
            cell(each.length, ".0f"),
        ]
        for each in _by_marker(outcomes)
    ]
    return Table(["steering", "size", "marks", "removed", "perplexity", "KL", "length"], rows)


def _dots(title: str, outcomes: Sequence[Outcome], pick: Pick, spec: str) -> Iterator[Block]:
    rows = [
        Dot(each.name, value, spread(value, spec), "plain" if _is_circuit(each) else "muted")
        for each in outcomes
        if (value := pick(each))
    ]
    if rows:
        yield DotPlot(title, rows, percent=spec.endswith("%"))


def _notes(evaluation: Evaluation) -> Iterator[Block]:
    for each in (evaluation.unsteered, evaluation.circuit, *evaluation.controls):
        if each.unanswered:
            yield Text(f"{each.name}: {each.unanswered} responses hold no answer.", "unsure")
    yield from (Text(note, "unsure") for note in evaluation.notes)


def _circuit(evaluation: Evaluation) -> Iterator[Block]:
    damage = evaluation.circuit.damage
    yield from map(Text, effect_lines(evaluation.unsteered, evaluation.circuit))
    yield from map(Text, damage_lines(damage) if damage else ())
    if damage and len(damage.kinds) > 1:
        kinds = sorted(damage.kinds, key=lambda kind: -kind.cost)
        rows: list[list[Cell]] = [
            [k.kind, cell(k.perplexity, "+.2%"), cell(k.kl, ".4f")] for k in kinds
        ]
        yield Table(["kind of text", "perplexity", "KL"], rows)


def _ladder(evaluation: Evaluation) -> Iterator[Block]:
    steps = [*evaluation.ladder, evaluation.circuit]
    picks: dict[str, Pick] = {
        f"Share of {evaluation.marker} removed": lambda outcome: outcome.suppression,
        "Rise in perplexity": lambda outcome: outcome.perplexity,
    }
    for title, pick in picks.items():
        points = [(step.neurons, value) for step in steps if (value := pick(step))]
        if len(points) > 1:
            yield LinePlot(title, "neurons steered", [Line(title, points)], percent=True)


def _substitutes(outcomes: Sequence[Outcome]) -> Table:
    rows = [[o.name, f"{o.marks:,}", *(f"{n:,}" for n in o.substitutes.values())] for o in outcomes]
    names = (name.replace("_", " ") for name in outcomes[0].substitutes)
    return Table(["steering", "marks", *names], rows)


def _neurons(evaluation: Evaluation) -> Iterator[Block]:
    strongest = sorted(evaluation.neurons, key=lambda each: each.effect.value)[:_NEURONS_SHOWN]
    if strongest:
        rows: list[list[Cell]] = [
            [each.neuron, f"{each.score:+.2f}", cell(each.effect, "+.2f")] for each in strongest
        ]
        yield Table(["strongest neurons", "gap x push", "change in log-odds, alone"], rows)
    if evaluation.correlation is not None:
        yield Text(f"Rank correlation with gap x push: {evaluation.correlation:+.2f}.", "muted")


def _examples(evaluation: Evaluation) -> Iterator[Block]:
    marker = with_built_in(carried_markers(evaluation.markers)).get(evaluation.marker)
    yield from (before_and_after(example, marker) for example in evaluation.examples)
