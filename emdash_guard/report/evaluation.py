"""The reports of `evaluate`, `mine` and `fix`: what an edit removes, beside what it costs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from emdash_guard.config.markers import carried_markers
from emdash_guard.gate.changes import Change
from emdash_guard.harm.outcome import (
    OWN_ANSWERS,
    Ability,
    BeforeAfter,
    Damage,
    Evaluation,
    Fitted,
    Habit,
    Harm,
    Status,
    Writing,
)
from emdash_guard.markers.built_in import SUMS, circuit_marker
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.report.blocks import (
    Block,
    Cell,
    Command,
    Dot,
    DotPlot,
    Folded,
    Kind,
    Page,
    Passage,
    Point,
    Points,
    Section,
    SideBySide,
    Table,
    Text,
    Tone,
    counted,
    first_few,
    spread,
)
from emdash_guard.report.controls import control_sections
from emdash_guard.report.differences import side_by_side
from emdash_guard.report.summary import (
    Summary,
    at_most,
    habit_names,
    has_fallen,
    label_of,
    largest_loss,
    listed,
    percent,
)
from emdash_guard.stats.intervals import Estimate
from emdash_guard.steering.circuit import Circuit

_VERDICTS: dict[Status, Text] = {
    "pass": Text("PASS: the harm is within its budget", "good"),
    "fail": Text("FAIL: the harm is over its budget", "bad"),
    "not shown": Text("NOT SHOWN: there is too little evidence to rule out harm", "unsure"),
}
_TONES: dict[Status, Tone] = {status: text.tone for status, text in _VERDICTS.items()}
_STATUSES: dict[Status, str] = {"pass": "passed", "fail": "failed", "not shown": "not shown"}
_QUANTISATION = (
    "Quantisation rounds a model's weights to make it cheaper to run. It is widely accepted, so it "
    "is the yardstick here. Fewer bits mean a larger change."
)
_KL = "KL measures how far the model's predictions of the next word moved. 0 is no change."
_AGREEMENT = "A token is a word or part of one, and the top token is the model's first choice."
_DECODINGS = (
    "A greedy answer always takes the model's likeliest next word. A sampled one has some chance "
    "in it."
)
_TASKS = {"quote": "quote a text that has one", "define": "define the word"}
_KINDS = {
    OWN_ANSWERS: "its own answers",
    "typeset": "typeset text",
    "formatted": "formatted text",
    "legal": "legal text",
    "technical": "technical text",
}
_OTHERS_LEFT = 3


def evaluation_page(evaluation: Evaluation, *next_commands: Command) -> Page:
    """The report of `evaluate`."""
    rest = [
        Section("What to do next", next_commands),
        Section("Details", list(_details(evaluation))),
        *(replace(section, is_folded=True) for section in control_sections(evaluation)),
    ]
    return _summary(evaluation).page(_title(evaluation), rest, _facts(evaluation))


def mined_page(
    circuit: Circuit, mined: Fitted, next_command: Command | None = None, fix: str | None = None
) -> Page:
    """The report of `mine`. `fix` is the command that fits an adapter for the same habits."""
    following: list[Block] = list(filter(None, [next_command]))
    if mined.left:
        purpose = "Neurons did not remove everything. An adapter usually removes more"
        following.append(Command(purpose, fix or "emdash-guard fix --help"))
    return _fitted_page(
        mined, Section("How mining ended", list(_mining(circuit, mined))), following
    )


def adapter_page(fitted: Fitted, notes: Sequence[Text], next_commands: Sequence[Block]) -> Page:
    """The report of `fix`. `notes` say how the habits were chosen and what was written."""
    ended = [Text(f"Fitting stopped because {fitted.stopped}."), *_fitting(fitted), *notes]
    return _fitted_page(fitted, Section("How it was made", ended), next_commands)


def _fitted_page(fitted: Fitted, ended: Section, next_commands: Sequence[Block]) -> Page:
    """It has no plot, which would give each habit a second figure."""
    evaluation = fitted.evaluation
    summary = replace(_summary(evaluation), plotted=[], unfixed=fitted.left)
    rest = [ended, Section("What to do next", next_commands)]
    return summary.page(_title(evaluation), rest, _facts(evaluation))


def _summary(evaluation: Evaluation) -> Summary:
    harm, changes = evaluation.harm, aimed_changes(evaluation)
    aimed_at = {change.marker for change in changes}
    others = [
        _as_change(habit)
        for habit in harm.habits
        if habit.decoding == "sampled" and habit.marks_after
        if habit.marker not in (*aimed_at, *SUMS)
    ][:_OTHERS_LEFT]
    shares = {h.marker: _as_change(h) for h in harm.habits if h.decoding == "sampled"}
    plotted = [
        shares[each.marker].model_copy(update={"fall": each.fall, "words": each.words})
        for each in changes
        if each.marker in shares
    ]
    own = carried_markers(evaluation.markers)
    markers = [circuit_marker(change.marker, own) for change in changes]
    return Summary(
        verdict=_VERDICTS[harm.verdict],
        before=evaluation.base,
        after=_edited(evaluation),
        changes=changes,
        price=_price(evaluation),
        warnings=list(_lost_quoting(evaluation, changes)),
        terms=[_QUANTISATION] * bool(harm.divergence.rounded),
        reasons=list(_reasons(harm)),
        cost=list(_cost(evaluation, changes)),
        left=[*aims_left(changes), *map(_other_left, others)],
        plotted=plotted + others,
        examples=[example_sides(each, markers) for each in evaluation.examples],
        examples_note="These were not chosen for how well the edit did."
        * bool(evaluation.examples),
    )


def _edit(evaluation: Evaluation) -> str:
    if evaluation.edit == "circuit":
        return f"the circuit {evaluation.circuit_name or ''}".strip()
    return f"the {evaluation.edit} {evaluation.model}"


def _edited(evaluation: Evaluation) -> str:
    if evaluation.edit == "model":
        return evaluation.model
    neurons = evaluation.circuit.neurons
    what = f", which changes {neurons:,} of its neurons" if neurons else ""
    return f"{evaluation.base} with {_edit(evaluation)}{what}"


def _title(evaluation: Evaluation) -> str:
    relation = "against" if evaluation.edit == "model" else "on"
    return f"Before and after: {_edit(evaluation)} {relation} {evaluation.base}"


def _facts(evaluation: Evaluation) -> dict[str, str]:
    questions = sum(each.questions for each in evaluation.harm.ability if not each.part_of)
    measured = [
        counted(evaluation.responses, "sampled answer"),
        f"{counted(evaluation.passages, 'passage')} of ordinary text",
        counted(questions, "question"),
    ]
    return {"Measured on": listed(measured)}


def _damage(evaluation: Evaluation) -> Damage:
    assert evaluation.circuit.damage
    return evaluation.circuit.damage


def _price(evaluation: Evaluation) -> str:
    """How far the model moved. It never says only that a failing edit is milder than 4 bits."""
    divergence, damage = evaluation.harm.divergence, _damage(evaluation)
    bits = divergence.less_than_bits
    finer = [each for each in divergence.rounded if bits is None or each.bits > bits]
    if bits and (divergence.status != "fail" or not finer):
        moved = f"and changes the model less than {bits}-bit quantisation does"
        moved += ", but more than the budget allows" * (divergence.status == "fail")
    elif finer:
        nearest = min(finer, key=lambda each: each.bits)
        is_overall = damage.whole_kl > nearest.damage.whole_kl
        moved = f"and changes the model more than {nearest.bits}-bit quantisation does"
        moved += "" if is_overall else " on some kinds of text"
    else:
        moved = ""
    harm = evaluation.harm
    failed: dict[str, Sequence[Ability | Writing | Habit]] = {
        "gets fewer answers right": harm.ability,
        "writes worse": harm.writing,
        "brings on another habit": harm.habits,
    }
    harms = [what for what, checks in failed.items() if any(c.status == "fail" for c in checks)]
    also = f"{'. The' if moved else 'and the'} edited model {listed(harms)}"
    return moved + also * bool(harms)


def _reasons(harm: Harm) -> Iterator[Section]:
    if harm.verdict == "pass":
        return
    reasons = harm.reasons(harm.verdict)
    blocks: list[Block] = [Points([Point("", reason) for reason in reasons])]
    terms = {"KL": _KL, "greedy": _DECODINGS}
    blocks += [Text(text, "muted") for term, text in terms.items() if term in " ".join(reasons)]
    if harm.verdict == "fail":
        yield Section("Why it failed", blocks)
    else:
        yield Section("What was not shown", blocks, "This is not a pass: there may still be harm.")


# The habits.


def aimed_changes(evaluation: Evaluation) -> list[Change]:
    """The habits that the edit is meant to remove."""
    none = Estimate.exact(0)
    return [
        Change(
            marker=after.marker,
            words=_words(evaluation, after.marker),
            unit="chars",
            before=before.rate or none,
            after=after.rate or none,
            marks=(before.marks, after.marks),
            answers=(evaluation.responses, evaluation.responses),
            fall=after.suppression,
        )
        for before, after in zip(
            evaluation.unsteered.markers, evaluation.circuit.markers, strict=True
        )
    ]


def _words(evaluation: Evaluation, marker: str) -> list[str]:
    found = carried_markers(evaluation.markers).get(marker)
    return list(found.phrasing.words) if found and found.phrasing else []


def _as_change(habit: Habit) -> Change:
    before, after = (round(side.value * habit.answers) for side in (habit.before, habit.after))
    return Change(
        marker=habit.marker,
        unit="share",
        before=habit.before,
        after=habit.after,
        marks=(before, after),
        answers=(habit.answers, habit.answers),
        fall=None,
    )


def aims_left(changes: Sequence[Change]) -> Iterator[Point]:
    for change in changes:
        before, after = change.marks
        text = f"{after:,} left in {counted(change.answers[1], 'answer')}"
        if after and has_fallen(change):
            yield Point(label_of(change), f"{text}.")
        elif after:
            yield Point(label_of(change), f"{text}, from {before:,}. No fall was shown.", "unsure")


def _other_left(change: Change) -> Point:
    before, after = percent(change.before.value), percent(change.after.value)
    return Point(label_of(change), f"in {after} of answers now, and {before} before.")


def example_sides(example: BeforeAfter, markers: Sequence[Marker]) -> SideBySide:
    def passage(title: str, text: str) -> Passage:
        document = Document(text)
        spans = sorted(span for marker in markers for span in document.spans(marker))
        return Passage(title, example.prompt, text if text.strip() else "(blank)", spans)

    return side_by_side(passage("before", example.before), passage("after", example.after))


# What it cost.


def _cost(evaluation: Evaluation, changes: Sequence[Change]) -> Iterator[Block]:
    harm = evaluation.harm
    sets = [each for each in harm.ability if not each.part_of or each.status == "fail"]
    unmeasured = Point("Right answers", "not measured.", "unsure")
    yield Points(
        [
            _checked("Change to the model", harm.divergence.status, _spending(evaluation)),
            *(list(map(ability_point, sets)) or [unmeasured]),
            *writing_points(harm.writing),
            *risen_points(harm.habits),
            *_quoting(evaluation, changes),
            *(Point("Note", note, "unsure") for note in evaluation.notes),
        ]
    )
    sides = [("this edit", _damage(evaluation))]
    sides += [(f"{each.bits}-bit quantisation", each.damage) for each in harm.divergence.rounded]
    rows: list[list[Cell]] = [
        [
            Text(name, "strong" if at == 0 else "plain"),
            _kl(damage.whole_kl),
            Text(_kl(damage.worst_by_kl.whole_kl), detail=f"({_kind(damage.worst_by_kl.kind)})"),
            _agreement(damage.agreement),
        ]
        for at, (name, damage) in enumerate(sides)
    ]
    yield Text(f"{_KL} {_AGREEMENT}", "muted")
    yield Table(["", "mean KL", "KL on the worst kind of text", "same top token"], rows)
    yield _divergence_plot(evaluation, sides)


def _divergence_plot(evaluation: Evaluation, sides: Sequence[tuple[str, Damage]]) -> DotPlot:
    divergence = evaluation.harm.divergence
    limit: list[tuple[Kind, float]] = [("bound", divergence.budget)] * bool(divergence.budget_bits)
    dots = [
        Dot(name, Estimate.exact(kl), _kl(kl), "muted" if at else _TONES[divergence.status], limit)
        for at, (name, damage) in enumerate(sides)
        for kl in [damage.worst_by_kl.whole_kl]
    ]
    return DotPlot("Change to the model, as KL on the worst kind of text", dots, as_bars=True)


def _checked(label: str, status: Status, text: str) -> Point:
    return Point(f"{label} ({_STATUSES[status]})", text, _TONES[status])


def _spending(evaluation: Evaluation) -> str:
    divergence = evaluation.harm.divergence
    worst = f"on its worst kind of text ({_kind(divergence.worst_kind)})"
    if not divergence.budget_bits:
        spent = f"{divergence.spent:.2%}" if divergence.spent < 10 else "over 1,000%"
        return (
            f"{worst}, the model predicts {spent} worse, and the budget is "
            f"{100 * divergence.budget:g}%."
        )
    used = divergence.spent / divergence.budget if divergence.budget else math.inf
    amount = f"{math.ceil(100 * used)}% of" if used < 2 else f"{used:,.1f} times"
    amount = amount if math.isfinite(used) else "more than" if divergence.spent else "none of"
    return (
        f"{worst}, it uses {amount} the budget. The budget is the change that "
        f"{divergence.budget_bits}-bit quantisation makes."
    )


def ability_point(ability: Ability) -> Point:
    text = (
        f"{ability.before:,} of {ability.questions:,} before, and {ability.after:,} after. "
        f"{ability.lost:,} became wrong, and {ability.gained:,} became right."
    )
    if ability.status == "not shown":
        text += " That is too little evidence to rule out a loss."
    else:
        text += f" The true loss could be up to {largest_loss(ability.loss)} questions."
    return _checked(f"Right answers, {ability.name}", ability.status, text)


def writing_points(checks: Sequence[Writing]) -> Iterator[Point]:
    """One point for each status. A quality counts under its worst status in any decoding."""
    seen: set[str] = set()
    status: Status
    for status in ("fail", "not shown", "pass"):
        new = [check for check in checks if check.status == status and check.name not in seen]
        seen |= {check.name for check in new}
        first = {check.name: check for check in reversed(new)}
        if status == "fail":
            text = " ".join(
                f"{_moved(check)} ({check.decoding})." for check in reversed(first.values())
            )
        else:
            names = listed(list(dict.fromkeys(check.name for check in new)))
            found = "no large change was shown in" if status == "pass" else "too little evidence on"
            text = f"{found} {names}."
            # There may have been no time for any greedy answer.
            lengths = [c for c in (*new, *checks) if c.name == "length" and c.before]
            text += f" {_moved(lengths[0])}." if "length" in first and lengths else ""
        if new:
            yield _checked("Writing", status, text)


def _moved(check: Writing) -> str:
    figures = f"from {_number(check.before)} to {_number(check.after)} {check.unit}"
    return f"{check.name.capitalize()} went {figures}"


def risen_points(habits: Sequence[Habit]) -> list[Point]:
    points: dict[str, Point] = {}
    for habit in sorted(habits, key=lambda h: (h.status != "fail", h.decoding != "sampled")):
        if habit.status == "fail" or (habit.change == "rose" and habit.marker not in SUMS):
            change, failed = _as_change(habit), habit.status == "fail"
            answers = counted(
                habit.answers, "greedy answer" if habit.decoding == "greedy" else "answer"
            )
            text = f"up from {habit.marks_before:,} to {habit.marks_after:,}, in {answers}."
            label = label_of(change) + " (failed)" * failed
            points.setdefault(habit.marker, Point(label, text, "bad" if failed else "unsure"))
    return at_most(list(points.values())) or [Point("Other habits", "none clearly rose.")]


def _lost_quoting(evaluation: Evaluation, changes: Sequence[Change]) -> Iterator[Text]:
    lost = [
        habit_names(change.marker, change.words)[1]
        for change, removal in zip(changes, evaluation.circuit.markers, strict=True)
        if any(use.is_lost for use in removal.literal.values())
    ]
    if lost:
        yield Text(
            f"Warning: the model now leaves out {listed(lost)} even where it is asked for them, as "
            "in a quotation. This does not count towards the verdict.",
            "unsure",
        )


def _quoting(evaluation: Evaluation, changes: Sequence[Change]) -> Iterator[Point]:
    for change, removal in zip(changes, evaluation.circuit.markers, strict=True):
        for task, use in removal.literal.items():
            text = (
                f"asked to {_TASKS.get(task, task)}, the model writes it in {use.steered} of "
                f"{counted(use.asked, 'answer')}. It did in {use.unsteered} before."
            )
            label = f"{label_of(change)} on request" + " (lost)" * use.is_lost
            yield Point(label, text, "unsure" if use.is_lost else "plain")


def _kind(kind: str) -> str:
    return _KINDS.get(kind, kind.replace("_", " "))


def _kl(value: float) -> str:
    return f"{value:.4f}" if value >= 0.001 or value <= 0 else f"{max(value, 1e-5):.5f}"


def _agreement(share: Estimate) -> str:
    return f"{math.floor(1000 * share.value + 1e-9) / 10:.1f}%"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


# The figures behind the summary, which are folded.


def _details(evaluation: Evaluation) -> Iterator[Block]:
    harm = evaluation.harm
    folds = {
        "Change to the model, by kind of text": list(_by_kind(_damage(evaluation))),
        "Right answers, by kind of question": list(_by_question(harm.ability)),
        "Writing": list(_by_quality(harm.writing)),
        "Every habit": [*_by_habit(harm.habits), *_in_their_place(evaluation)],
    }
    yield from (Folded(title, blocks) for title, blocks in folds.items() if blocks)


def _status(status: Status) -> Text:
    return Text(_STATUSES[status], _TONES[status])


def _by_kind(damage: Damage) -> Iterator[Block]:
    rows: list[list[Cell]] = [
        [_kind(each.kind), _kl(each.whole_kl), _agreement(each.agreement), _rise(each.perplexity)]
        for each in sorted(damage.every_kind, key=lambda kind: -kind.whole_kl)
    ]
    overall = _kl(damage.whole_kl), _agreement(damage.agreement), _rise(damage.perplexity)
    rows.append([Text("all ordinary text", "strong"), *overall])
    yield Table(["kind of text", "KL", "same top token", "perplexity"], rows)
    notes = ["Perplexity is how surprised the model is by a text, so a rise is worse."]
    if damage.rounding_floor is not None:
        notes.append(f"Computing in 16 bits gives a KL of {_kl(damage.rounding_floor)} by itself.")
    if damage.lost:
        lost = (f"{each.token!r} +{each.nats:.2f} in {each.times} uses" for each in damage.lost)
        notes.append(f"The tokens whose total loss rose most, in nats: {', '.join(lost)}.")
    yield Text(" ".join(notes), "muted")


def _rise(perplexity: Estimate) -> str:
    if math.isinf(perplexity.high):
        return f"{perplexity.value:+.2%} (too little text for a range)"
    return spread(perplexity, "+.2%")


def _by_question(abilities: Sequence[Ability]) -> Iterator[Block]:
    rows: list[list[Cell]] = [
        [
            Text(each.name, "plain" if each.part_of else "strong"),
            # One kind of question can fail, but need not have enough questions to pass.
            _status(each.status),
            *(f"{n:,}" for n in (each.questions, each.before, each.after, each.lost, each.gained)),
            "" if each.status == "not shown" else largest_loss(each.loss),
        ]
        for each in abilities
    ]
    headings = ["questions", "right before", "right after", "became wrong", "became right"]
    if rows:
        yield Table(["", "check", *headings, "largest likely loss"], rows, words=2)
    lost = {e.prompt: e for ability in abilities for e in ability.examples}
    for each in list(lost.values())[:_OTHERS_LEFT]:
        right = Passage("before (right)", each.prompt, each.before)
        yield side_by_side(right, Passage("after (wrong)", each.prompt, each.after or "(blank)"))


def _by_quality(checks: Sequence[Writing]) -> Iterator[Block]:
    rows: list[list[Cell]] = [
        [each.name, each.decoding, _status(each.status), each.unit]
        + [_number(value) for value in (each.before, each.after)]
        for each in checks
    ]
    if rows:
        yield Table(["quality", "decoding", "check", "unit", "before", "after"], rows, words=4)
        yield Text(_DECODINGS, "muted")


def _by_habit(habits: Sequence[Habit]) -> Iterator[Block]:
    rows: list[list[Cell]] = [
        [
            label_of(_as_change(each)),
            each.decoding,
            Text(each.change or "not clear", "bad" if each.status == "fail" else "plain"),
            percent(each.before.value),
            percent(each.after.value),
        ]
        for each in habits
    ]
    if rows:
        yield Table(["answers with", "decoding", "change", "before", "after"], rows, words=3)


def _in_their_place(evaluation: Evaluation) -> Iterator[Text]:
    for before, after in zip(evaluation.unsteered.markers, evaluation.circuit.markers, strict=True):
        name = habit_names(after.marker)[1]
        if after.instead:
            instead = ", ".join(f"{text!r} ({times})" for text, times in after.instead.items())
            yield Text(f"Written in the place of {name}: {instead}.")
        moved = [
            f"{other.replace('_', ' ')} {before.substitutes[other]} before and {count} after"
            for other, count in after.substitutes.items()
            if count or before.substitutes[other]
        ]
        if moved:
            yield Text(f"The usual substitutes for {name}: {'; '.join(moved)}.")


# What only `mine` and `fix` report.


def _mining(circuit: Circuit, mined: Fitted) -> Iterator[Block]:
    counts = {"mutes": len(circuit.edit.clamps), "scales": len(circuit.edit.scales)}
    changes = listed([f"{verb} {count}" for verb, count in counts.items() if count])
    yield Text(f"Mining stopped because {mined.stopped}. The circuit {changes} of the neurons.")
    yield from _fitting(mined)
    yield Text(_dial_line(circuit))


def _fitting(fitted: Fitted) -> Iterator[Block]:
    if fitted.rounds > 1:
        yield Text(f"It took {fitted.rounds} rounds of sampling the model and fitting again.")
    if fitted.replacements:
        words = first_few([f'"{text.strip()}"' for text in fitted.replacements])
        yield Text(f"These began to take a habit's place, so they were held down too: {words}.")
    if fitted.cut_short:
        yield Text(f"To keep to --minutes, it cut these short: {', '.join(fitted.cut_short)}.")
    if fitted.rejected:
        edits = f"{fitted.evaluation.edit}s"
        yield Text(f"It stepped back from stronger {edits} that did not pass the same checks:")
        yield Points([Point("", sentence) for sentence in fitted.rejected])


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
