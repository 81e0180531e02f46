"""What a circuit does, in sentences: the effect beside its damage, each with its interval."""

from collections.abc import Iterator

from emdash_guard.mining.outcome import Damage, Mined, Outcome, Removal
from emdash_guard.stats.intervals import Estimate
from emdash_guard.steering.circuit import Circuit

_LITERAL = {"quote": "asked to quote one", "define": "asked to define one"}


def mined_lines(circuit: Circuit, mined: Mined) -> Iterator[str]:
    changes = {"muted": len(circuit.clamps), "scaled": len(circuit.scales)}
    how = " and ".join(f"{count} {name}" for name, count in changes.items() if count)
    yield f"{len(circuit.neurons)} neurons: {how}. It stopped because {mined.stopped}."
    if mined.cut_short:
        yield f"To keep to --minutes, it did less {', '.join(mined.cut_short)}."
    yield f"\nOn {mined.responses} held-out responses, with 95% intervals:"
    yield from (f"  {line}" for line in effect_lines(mined.unsteered, mined.circuit))
    if mined.spoils_answers:
        yield "  WARNING: this circuit spoils the model's answers."
    if damage := mined.circuit.damage:
        yield f"\nOn {damage.tokens:,} tokens of held-out text:"
        yield from (f"  {line}" for line in damage_lines(damage))
    for example in mined.examples[:2]:
        yield ""
        yield from (f"{part:>6}: {' '.join(text.split())}" for part, text in example)
    if dial := circuit.dial:
        auc = "" if dial.auc is None else f", AUC {dial.auc:.2f}"
        yield f"\nDial: unlikely below {dial.low}, likely above {dial.high}{auc}"
    else:
        yield "\nDial: not calibrated, since the model's own responses held too few decisions"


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
        by_perplexity = max(damage.kinds, key=lambda kind: kind.perplexity.value)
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
    return f"{estimate.value:{spec}} ({estimate.low:{spec}} to {estimate.high:{spec}})"
