"""What a circuit does, in sentences: the effect beside its damage, each with its interval."""

import math
from collections.abc import Iterator

from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.mining.outcome import BeforeAfter, Damage, Mined, Outcome, Removal
from emdash_guard.report.blocks import (
    Block,
    Command,
    Page,
    Passage,
    Section,
    SideBySide,
    Text,
    spread,
)
from emdash_guard.stats.intervals import Estimate
from emdash_guard.steering.circuit import Circuit

_LITERAL = {"quote": "asked to quote one", "define": "asked to define one"}


def mined_page(circuit: Circuit, mined: Mined, gating: str | None) -> Page:
    """`gating` is the command that gates the result."""
    changes = {"muted": len(circuit.clamps), "scaled": len(circuit.scales)}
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
    marker = circuit.find_markers()[0]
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
