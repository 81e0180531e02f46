"""The reports of `mine` and `evaluate`: every effect beside its damage."""

import math
from collections.abc import Callable, Iterator, Sequence

from emdash_guard.config.markers import carried_markers
from emdash_guard.harm.outcome import BeforeAfter, Damage, Evaluation, Mined, Outcome, Removal
from emdash_guard.markers.built_in import with_built_in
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

# What a circuit does, in sentences: the effect beside its damage, each with its interval.

_LITERAL = {"quote": "asked to quote one", "define": "asked to define one"}


def mined_page(circuit: Circuit, mined: Mined, gating: str | None) -> Page:
    """`gating` is the command that gates the result."""
    changes = {"muted": len(circuit.edit.clamps), "scaled": len(circuit.edit.scales)}
    how = " and ".join(f"{count} {name}" for name, count in changes.items() if count)
    headline = f"{len(circuit.neurons)} neurons: {how}. It stopped because {mined.stopped}."
    if mined.cut_short:
        headline += f" To keep to --minutes, it did less {', '.join(mined.cut_short)}."
    effects = [Text(f"  {line}") for line in effect_lines(mined.unsteered, mined.circuit)]
    effects += [
        Text("  WARNING: this circuit spoils the model's answers.", "bad")
    ] * mined.spoils_answers
    sections = [Section(f"On {mined.responses} held-out responses, with 95% intervals:", effects)]
    if damage := mined.circuit.damage:
        lines = [Text(f"  {line}") for line in damage_lines(damage)]
        sections.append(Section(f"On {damage.tokens:,} tokens of held-out text:", lines))
    marker = circuit.dial_marker()
    sections += [Section("", [before_and_after(one, marker)]) for one in mined.examples[:2]]
    last: list[Block] = [Text(_dial_line(circuit))]
    last += [Command("To gate the result", gating)] if gating else []
    return Page(circuit.model, [*sections, Section("", last)], Text(headline))


def before_and_after(example: BeforeAfter, marker: Marker | None) -> SideBySide:
    return SideBySide(
        *(
            Passage(title, example.prompt, text, Document(text).spans(marker) if marker else [])
            for title, text in (("before", example.before), ("after", example.after))
        )
    )


def _dial_line(circuit: Circuit) -> str:
    if not (dial := circuit.dial):
        return "Dial: not calibrated, since the model's own responses held too few decisions"
    auc = "" if dial.auc is None else f", AUC {dial.auc:.2f}"
    return f"Dial: unlikely below {dial.low}, likely above {dial.high}{auc}"


def effect_lines(unsteered: Outcome, steered: Outcome) -> Iterator[str]:
    for before, after in zip(unsteered.markers, steered.markers, strict=True):
        yield f"{after.marker}: {before.marks} to {after.marks} written{_fall(after.suppression)}"
        yield from (f"  {line}" for line in _marker_details(before, after))
    rules = dict.fromkeys([*steered.set_aside, *unsteered.set_aside])
    counts = [
        f"{rule} {unsteered.set_aside.get(rule, 0)} to {steered.set_aside.get(rule, 0)}"
        for rule in rules
    ]
    yield f"answers that the gate would set aside: {', '.join(counts) or 'none'}"
    yield f"characters an answer: {unsteered.length.value:.0f} to {steered.length.value:.0f}"


def damage_lines(damage: Damage) -> Iterator[str]:
    yield f"perplexity {_spread(damage.perplexity, '+.2%')}, KL {damage.kl.value:.4f}"
    if len(damage.kinds) > 1:
        by_perplexity = damage.worst_by_perplexity
        by_kl = max(damage.kinds, key=lambda kind: kind.kl.value)
        yield f"worst perplexity: {by_perplexity.kind}, {_spread(by_perplexity.perplexity, '+.2%')}"
        yield f"worst KL: {by_kl.kind}, {_spread(by_kl.kl, '.4f')}"
    if damage.rounding_floor is not None:
        yield f"rounding alone gives a KL of {damage.rounding_floor:.4f}, which is taken off these"
    if damage.lost:
        lost = (f"{each.token!r} {each.nats:.2f} in {each.times}" for each in damage.lost)
        yield f"tokens that lost most, in nats over all their uses: {', '.join(lost)}"


def _marker_details(before: Removal, after: Removal) -> Iterator[str]:
    if (before.expected, after.expected) != (before.marks, after.marks):
        fall = _fall(after.expected_suppression)
        yield f"expected: {before.expected:.1f} to {after.expected:.1f}{fall}"
    if after.instead:
        yield "in its place: " + ", ".join(f"{text!r} {n}" for text, n in after.instead.items())
    moved = [
        f"{name} {before.substitutes[name]} to {count}"
        for name, count in after.substitutes.items()
        if count or before.substitutes[name]
    ]
    if after.substitutes:
        yield f"substitutes: {', '.join(moved) or 'none'}"
    for task, use in after.literal.items():
        yield (
            f"{_LITERAL[task]}, it writes it in {use.steered} of {use.asked} answers "
            f"({use.share.low:.0%} to {use.share.high:.0%}); unsteered, in {use.unsteered}"
        )


def _fall(estimate: Estimate | None) -> str:
    return f", a rate lower by {_spread(estimate, '.1%')}" if estimate else ""


def _spread(estimate: Estimate, spec: str) -> str:
    if math.isinf(estimate.high):
        return f"{estimate.value:{spec}} (too little text for an interval)"
    return spread(estimate, spec)


# The report of `emdash-guard evaluate`: every effect beside its damage.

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
