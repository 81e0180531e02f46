"""An evaluation in the terminal: every effect beside its damage."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from emdash_guard.mining.outcome import Damage, Evaluation, Outcome
from emdash_guard.report import cells
from emdash_guard.report.mined import damage_lines, effect_lines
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
    yield Text("\nWith the circuit:")
    yield from (cells.line(f"  {line}") for line in details(evaluation))
    if (damage := evaluation.circuit.damage) and len(damage.kinds) > 1:
        yield from (Text(), _kinds(damage))
    if evaluation.controls and evaluation.circuit.substitutes:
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


def details(evaluation: Evaluation) -> Iterator[str]:
    yield from effect_lines(evaluation.unsteered, evaluation.circuit)
    yield from damage_lines(evaluation.circuit.damage) if evaluation.circuit.damage else ()


def _kinds(damage: Damage) -> Table:
    table = cells.table("kind of text", "perplexity", "KL")
    for each in sorted(damage.kinds, key=lambda kind: -kind.cost):
        figures = cells.cell(each.perplexity, "+.2%", "  "), cells.cell(each.kl, ".4f", "  ")
        table.add_row(cells.line(each.kind), *figures)
    return table


def _outcomes(sections: Sequence[Sequence[Outcome]]) -> Table:
    table = cells.table("steering", "size", "marks", "removed", "perplexity", "KL", "length")
    for section in sections:
        for each in section:
            table.add_row(
                each.name,
                str(each.neurons or ""),
                str(each.marks),
                cells.cell(each.suppression, ".0%"),
                cells.cell(each.perplexity, "+.2%"),
                cells.cell(each.kl, ".4f"),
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
