"""An evaluation in the terminal: every effect beside its damage."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from emdash_guard.mining.evaluation.outcome import Evaluation, Outcome
from emdash_guard.report import cells
from emdash_guard.report.safe_text import printable

_NEURONS_SHOWN = 10


def evaluation_report(evaluation: Evaluation) -> Iterator[RenderableType]:
    yield Text(
        printable(
            f"{evaluation.marker} on {evaluation.model}: {evaluation.responses:,} held-out "
            f"responses, {evaluation.passages} held-out passages; 95% intervals below each figure"
        )
    )
    main = [evaluation.unsteered, evaluation.circuit]
    yield from (Text(), _outcomes([main, evaluation.controls, evaluation.ladder]))
    yield from (Text(), _substitutes(main + evaluation.controls))
    if evaluation.neurons:
        yield from (Text(), _neurons(evaluation))
    for example in evaluation.examples:
        lines = [f"{part:>6}: {' '.join(text.split())}" for part, text in example]
        yield Text(printable("\n".join(["", *lines])))
    for outcome in main + evaluation.controls:
        if outcome.unanswered:
            yield Text(f"{outcome.name}: {outcome.unanswered} responses hold no answer.", "yellow")
    yield from (Text(printable(note), "yellow") for note in evaluation.notes)


def _outcomes(sections: Sequence[Sequence[Outcome]]) -> Table:
    table = cells.table("steering", "size", "marks", "removed", "perplexity", "KL", "length")
    for section in sections:
        for each in section:
            table.add_row(
                each.name,
                str(each.neurons or ""),
                str(each.marks),
                cells.cell(each.suppression, ".0%"),
                cells.cell(each.perplexity, "+.1%"),
                cells.cell(each.kl, ".3f"),
                cells.cell(each.length, ".0f"),
                style="bold" if each.name == "circuit" else "",
            )
        table.add_section()
    return table


def _substitutes(outcomes: Sequence[Outcome]) -> Table:
    table = cells.table(
        "substitutes", *(name.replace("_", "\n") for name in outcomes[0].substitutes)
    )
    for each in outcomes:
        table.add_row(each.name, *map(str, each.substitutes.values()))
    return table


def _neurons(evaluation: Evaluation) -> Table:
    table = cells.table("strongest neurons", "gap x push", "change in log-odds, alone")
    for each in sorted(evaluation.neurons, key=lambda n: n.effect.value)[:_NEURONS_SHOWN]:
        table.add_row(each.neuron, f"{each.score:+.2f}", cells.cell(each.effect, "+.2f", "  "))
    if evaluation.correlation is not None:
        table.caption = f"Rank correlation over the circuit: {evaluation.correlation:+.2f}"
    return table
