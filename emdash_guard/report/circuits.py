"""The reports of `mine` and `evaluate`, which show each effect of a circuit beside its damage."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from emdash_guard.config.markers import carried_markers
from emdash_guard.harm.outcome import BeforeAfter, Damage, Evaluation, Mined, Outcome, Removal
from emdash_guard.markers.built_in import circuit_marker
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.report.blocks import (
    Block,
    Cell,
    Command,
    Dot,
    DotPlot,
    Line,
    LinePlot,
    Page,
    Passage,
    Section,
    SideBySide,
    Table,
    Text,
    cell,
    spread,
)
from emdash_guard.stats.intervals import Estimate
from emdash_guard.steering.circuit import Circuit

_NEURONS_SHOWN = 10
_TASKS = {"quote": "Asked to quote a text with the mark", "define": "Asked to define the word"}
_RANKINGS_EXPLAINED = (
    "The rows that begin with 'top' mute the neurons that a simpler ranking picks for {marker}. "
    "A neuron's gap is how much more active it is at the mark than at the contrast, and its push "
    "is its direct effect on the mark's logit. Among the neurons with the largest gaps, the "
    "promoters are those that make the mark likelier, and the suppressors make it less likely."
)


def mined_page(circuit: Circuit, mined: Mined, gate_command: str | None) -> Page:
    """The report of `mine`. `gate_command` is the pytest command that tests the circuit."""
    counts = {"mutes": len(circuit.edit.clamps), "scales": len(circuit.edit.scales)}
    changes = " and ".join(f"{verb} {count}" for verb, count in counts.items() if count)
    headline = (
        f"The circuit {changes} of the model's neurons. Mining stopped because {mined.stopped}."
    )
    if mined.cut_short:
        headline += f" To keep to --minutes, it cut these short: {', '.join(mined.cut_short)}."
    effects = [Text(f"  {line}") for line in effect_lines(mined.unsteered, mined.circuit)]
    if mined.degrades_answers:
        effects.append(Text("  WARNING: this circuit degrades the model's answers.", "bad"))
    sections = [Section(f"On {mined.responses} held-out responses, with 95% intervals:", effects)]
    if damage := mined.circuit.damage:
        lines = [Text(f"  {line}") for line in damage_lines(damage)]
        sections.append(Section(f"On {damage.tokens:,} tokens of held-out text:", lines))
    markers = circuit.find_markers()
    sections += [Section("", [_side_by_side(example, markers)]) for example in mined.examples[:2]]
    last: list[Block] = [Text(_dial_line(circuit))]
    last += [Command("To gate the result", gate_command)] if gate_command else []
    return Page(circuit.model, [*sections, Section("", last)], Text(headline))


def evaluation_page(evaluation: Evaluation) -> Page:
    """The report of `evaluate`."""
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
    intro = (
        f"On {evaluation.responses:,} held-out responses of {evaluation.model} and "
        f"{evaluation.passages:,} held-out passages, with 95% intervals."
    )
    own = carried_markers(evaluation.markers)
    markers = [circuit_marker(removal.marker, own) for removal in evaluation.circuit.markers]
    sections = [
        Section("Effect and damage", effects, intro),
        Section("The circuit", list(_circuit_details(evaluation))),
        Section("By the number of neurons", list(_by_size(evaluation))),
        Section("Substitutes", list(_substitutes(every)) if evaluation.controls else []),
        Section("Each neuron alone", list(_neurons(evaluation))),
        Section("Responses", [_side_by_side(each, markers) for each in evaluation.examples]),
    ]
    return Page(f"A circuit on {evaluation.model}", sections, _headline(evaluation))


# The sentences that both reports use.


def effect_lines(unsteered: Outcome, steered: Outcome) -> Iterator[str]:
    """What steering did to each marker, and to the answers as a whole."""
    for before, after in zip(unsteered.markers, steered.markers, strict=True):
        change = _change_in_rate(after.suppression)
        yield f"{after.marker}: {before.marks} written before and {after.marks} after.{change}"
        yield from (f"  {line}" for line in _marker_details(before, after))
    old, new = unsteered.set_aside, steered.set_aside
    counts = [
        f"'{rule}' {old.get(rule, 0)} before and {new.get(rule, 0)} after" for rule in new | old
    ]
    yield f"Answers that the gate would exclude: {'; '.join(counts) or 'none'}."
    yield (
        f"Characters per answer: {unsteered.length.value:.0f} before and "
        f"{steered.length.value:.0f} after."
    )


def damage_lines(damage: Damage) -> Iterator[str]:
    """How much steering changed the model's predictions of ordinary text."""
    yield f"Perplexity changes by {_spread(damage.perplexity, '+.2%')}."
    yield f"The KL divergence from the unsteered model is {damage.kl.value:.4f} per token."
    if len(damage.kinds) > 1:
        worst = damage.worst_by_perplexity
        rise = _spread(worst.perplexity, "+.2%")
        yield f"Worst kind of text by perplexity: {worst.kind}, {rise}."
        worst = max(damage.kinds, key=lambda kind: kind.kl.value)
        yield f"Worst kind of text by KL: {worst.kind}, {_spread(worst.kl, '.4f')}."
    if damage.rounding_floor is not None:
        yield (
            f"Rounding in this dtype gives a KL of {damage.rounding_floor:.4f} by itself, which "
            "has been subtracted."
        )
    if damage.lost:
        lost = (f"{each.token!r} +{each.nats:.2f} in {each.times} uses" for each in damage.lost)
        yield f"Tokens whose total loss rose most, in nats: {', '.join(lost)}."


def _marker_details(before: Removal, after: Removal) -> Iterator[str]:
    if (before.expected, after.expected) != (before.marks, after.marks):
        yield (
            f"Expected from the model's probabilities: {before.expected:.1f} before and "
            f"{after.expected:.1f} after.{_change_in_rate(after.expected_suppression)}"
        )
    if after.instead:
        instead = ", ".join(f"{text!r} ({times})" for text, times in after.instead.items())
        yield f"Written in its place: {instead}."
    if after.substitutes:
        moved = [
            f"{name} {before.substitutes[name]} before and {count} after"
            for name, count in after.substitutes.items()
            if count or before.substitutes[name]
        ]
        yield f"Its usual substitutes: {'; '.join(moved) or 'none were written'}."
    for task, use in after.literal.items():
        yield (
            f"{_TASKS[task]}, the model writes it in {use.steered} of {use.asked} answers "
            f"({use.share.low:.0%} to {use.share.high:.0%}). Unsteered, it does in {use.unsteered}."
        )


def _change_in_rate(fall: Estimate | None) -> str:
    if fall is None:
        return ""
    clear = _clear_change(fall)
    return f" The rate {clear}." if clear else " That is not enough to be sure of a change."


def _clear_change(fall: Estimate) -> str | None:
    """Such as "falls by 90% (80% to 95%)". None if the interval allows both a fall and a rise."""
    if fall.low > 0:
        return f"falls by {spread(fall, '.1%')}"
    if fall.high < 0:
        return f"rises by {_spread(Estimate(-fall.value, -fall.high, -fall.low), '.1%')}"
    return None


def _spread(estimate: Estimate, spec: str) -> str:
    if math.isinf(estimate.high):
        return f"{estimate.value:{spec}} (too little text for an interval)"
    return spread(estimate, spec)


def _side_by_side(example: BeforeAfter, markers: Sequence[Marker]) -> SideBySide:
    def passage(title: str, text: str) -> Passage:
        document = Document(text)
        spans = sorted(span for marker in markers for span in document.spans(marker))
        return Passage(title, example.prompt, text, spans)

    return SideBySide(passage("before", example.before), passage("after", example.after))


def _dial_line(circuit: Circuit) -> str:
    if not (dial := circuit.dial):
        return (
            f"The dial is not calibrated, because the model's answers held too few clear choices "
            f"between {circuit.marker} and {circuit.contrast}."
        )
    auc = "" if dial.auc is None else f" (AUC {dial.auc:.2f})"
    return (
        f"On the dial, {circuit.marker} is unlikely below {dial.low} and likely above "
        f"{dial.high}{auc}."
    )


# The sections of an evaluation.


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


def _headline(evaluation: Evaluation) -> Text:
    circuit, effects = evaluation.circuit, []
    for before, after in zip(evaluation.unsteered.markers, circuit.markers, strict=True):
        unclear = f"shows no clear change ({before.marks} before and {after.marks} after)"
        clear = _clear_change(after.suppression) if after.suppression else None
        effects.append(f"{after.marker} {clear or unclear}")
    costs = [f"by {circuit.perplexity.value:+.2%}"] if circuit.perplexity else []
    if circuit.damage and len(circuit.damage.kinds) > 1:
        worst = circuit.damage.worst_by_perplexity.perplexity.value
        costs.append(f"by {worst:+.2%} on the worst kind of text")
    cost = f" Perplexity changes {', and '.join(costs)}." if costs else ""
    return Text(f"With this circuit, {'; '.join(effects)}.{cost}")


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
    yield from (Text(note, "unsure") for note in evaluation.notes)
    if any(control.name.startswith("top") for control in evaluation.controls):
        yield Text(_RANKINGS_EXPLAINED.format(marker=evaluation.marker), "muted")


def _circuit_details(evaluation: Evaluation) -> Iterator[Block]:
    damage = evaluation.circuit.damage
    yield from map(Text, effect_lines(evaluation.unsteered, evaluation.circuit))
    yield from map(Text, damage_lines(damage) if damage else ())
    if damage and len(damage.kinds) > 1:
        rows: list[list[Cell]] = [
            [each.kind, cell(each.perplexity, "+.2%"), cell(each.kl, ".4f")]
            for each in sorted(damage.kinds, key=lambda kind: -kind.cost)
        ]
        yield Table(["kind of text", "perplexity", "KL"], rows)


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
