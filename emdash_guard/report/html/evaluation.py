"""The page of `emdash-guard evaluate`: every effect beside its damage."""

from collections.abc import Callable, Iterator, Sequence

from emdash_guard.files.markers import carried_markers
from emdash_guard.markers.built_in import with_built_in
from emdash_guard.markers.document import Document
from emdash_guard.mining.outcome import Evaluation, Outcome
from emdash_guard.report.blocks import (
    Block,
    Dot,
    DotPlot,
    Line,
    LinePlot,
    Page,
    Passage,
    Section,
    Table,
    Text,
    spread,
)
from emdash_guard.report.evaluation import details
from emdash_guard.stats.intervals import Estimate

_NEURONS_SHOWN = 25
Pick = Callable[[Outcome], Estimate | None]


def evaluation_page(evaluation: Evaluation) -> Page:
    steered = [evaluation.circuit, *evaluation.controls]
    effects = [
        *_dots("Share of the marks removed", steered, lambda o: o.suppression, ".0%"),
        *_dots("Rise in perplexity on ordinary text", steered, lambda o: o.perplexity, "+.1%"),
        *_dots(
            "Characters a response", [evaluation.unsteered, *steered], lambda o: o.length, ".0f"
        ),
        *_notes(evaluation),
    ]
    sections = [
        Section("Effect and damage", effects, "On held-out prompts and text, with 95% intervals."),
        Section("The circuit", list(_circuit(evaluation))),
        Section("By the number of neurons", list(_ladder(evaluation))),
        Section("Substitutes", [_substitutes([evaluation.unsteered, *steered])]),
        Section("Each neuron alone", list(_neurons(evaluation))),
        Section("Responses", list(_examples(evaluation))),
    ]
    facts = {
        "Marker": evaluation.marker,
        "Neurons": f"{evaluation.circuit.neurons:,}",
        "Responses": f"{evaluation.responses:,}",
        "Passages": f"{evaluation.passages:,}",
    }
    return Page(f"A circuit on {evaluation.model}", sections, facts=facts)


def _dots(title: str, outcomes: Sequence[Outcome], pick: Pick, spec: str) -> Iterator[Block]:
    rows = [
        Dot(each.name, value, spread(value, spec), "plain" if each.name == "circuit" else "muted")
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
    yield from (Text(line.strip()) for line in details(evaluation))
    kinds = evaluation.circuit.damage.kinds if evaluation.circuit.damage else []
    if len(kinds) > 1:
        rows = [Dot(each.kind, each.perplexity, spread(each.perplexity, "+.2%")) for each in kinds]
        yield DotPlot("Rise in perplexity, by kind of text", rows, percent=True)


def _ladder(evaluation: Evaluation) -> Iterator[Block]:
    steps = [*evaluation.ladder, evaluation.circuit]
    picks: dict[str, Pick] = {
        "Share of the marks removed": lambda outcome: outcome.suppression,
        "Rise in perplexity": lambda outcome: outcome.perplexity,
    }
    for title, pick in picks.items():
        points = [(step.neurons, value) for step in steps if (value := pick(step))]
        if len(points) > 1:
            yield LinePlot(title, "neurons steered", [Line(title, points)], percent=True)


def _substitutes(outcomes: Sequence[Outcome]) -> Table:
    rows = [[o.name, f"{o.marks:,}", *(f"{n:,}" for n in o.substitutes.values())] for o in outcomes]
    return Table(["steering", "marks", *outcomes[0].substitutes], rows)


def _neurons(evaluation: Evaluation) -> Iterator[Block]:
    strongest = sorted(evaluation.neurons, key=lambda each: each.effect.value)[:_NEURONS_SHOWN]
    if strongest:
        rows = [Dot(each.neuron, each.effect, spread(each.effect, "+.2f")) for each in strongest]
        yield DotPlot("Change in the mark's log-odds, strongest first", rows)
    if evaluation.correlation is not None:
        yield Text(f"Rank correlation with gap x push: {evaluation.correlation:+.2f}.", "muted")


def _examples(evaluation: Evaluation) -> Iterator[Block]:
    marker = with_built_in(carried_markers(evaluation.markers)).get(evaluation.marker)
    for example in evaluation.examples:
        for title, text in (("Unsteered", example.before), ("With the circuit", example.after)):
            yield Passage(
                title, example.prompt, text, Document(text).spans(marker) if marker else []
            )
