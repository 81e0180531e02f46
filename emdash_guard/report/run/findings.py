"""What failed and by how much, in plain sentences, with an example and what to do next."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from emdash_guard.gate.result import Check, Example, Result, Rise
from emdash_guard.gate.run_folder import Run
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.records.responses import MARKERS_FILE
from emdash_guard.report.blocks import (
    Block,
    Command,
    Passage,
    Point,
    Points,
    Section,
    Text,
    counted,
)
from emdash_guard.report.differences import side_by_side
from emdash_guard.report.run import verdicts, wording
from emdash_guard.report.summary import habit_names

_MOST_FINDINGS = 3
_TO_REACH = ("--emdash-endpoint=", "--emdash-served-as=", "--emdash-server-sampling")


def findings_section(run: Run, *, with_example: bool = True) -> Section:
    """Give one finding for each habit, from the test that shows it best."""
    habits = _failures(run)
    blocks: list[Block] = []
    for number, [(_, result), *others] in enumerate(habits[:_MOST_FINDINGS]):
        more = f", and {counted(len(others), 'more test')}" if others else ""
        blocks.append(Text(_sentence(result), "strong", f"({verdicts.name(result)}{more})"))
        if result.no_evidence:
            blocks.append(Text(f"The cause: {result.no_evidence}."))
        if number == 0 and with_example:
            blocks += worst_example(run)
    if rest := [Point("", _sentence(result)) for [(_, result), *_] in habits[_MOST_FINDINGS:]]:
        blocks += [Text("Also failed:"), Points(rest)]
    for message, count in Counter(run.errors.values()).items():
        blocks.append(Text(f"No verdict in {counted(count, 'test')}: {message}", "strong"))
    return Section("What failed", blocks)


def worst_example(run: Run) -> list[Block]:
    """An answer that shows the first finding, beside the baseline's if that was kept."""
    earlier = run.baseline.examples if run.baseline else {}
    firsts = [tests[0] for tests in _failures(run)[:1]]
    return [block for key, result in firsts for block in _example(result, earlier.get(key))]


def next_section(run: Run, folder: Path | None) -> Section:
    """`folder` holds the run, if it was saved."""
    return Section("What to do next", [*_steering(run, folder), *_new_baseline(run)])


def _failures(run: Run) -> list[list[tuple[str, Result]]]:
    """The failed tests of each habit. The habit that readers meet most often comes first."""
    habits: dict[str, list[tuple[str, Result]]] = {}
    for key, result in sorted(run.results.items(), key=lambda item: _priority(item[1])):
        if not result.passed:
            habits.setdefault(_habit(result), []).append((key, result))
    return sorted(habits.values(), key=lambda t: (_is_minor(t[0][1]), -_prevalence(t[0][1])))


def _prevalence(result: Result) -> float:
    """The share of the answers that have a mark. For a rate, it is the most that it could be."""
    figures = [group.figures for group in result.groups if group.figures]
    marked = sum(float(each.marks.clip(max=each.answers).sum()) for each in figures)
    return marked / (sum(float(each.answers.sum()) for each in figures) or 1)


def _is_minor(result: Result) -> tuple[bool, ...]:
    return not result.looks_broken, not result.has_too_many, not result.settled


def _habit(result: Result) -> str:
    if result.no_evidence:
        return "no evidence"
    if result.looks_broken:
        return "sanity"
    if all(check.holds for check in result.checks) and result.baseline and result.baseline.obstacle:
        return "not comparable"
    if result.assertion == "answers":
        return "right answers"
    marker = BUILT_IN.get(result.marker)
    return "dashes" if marker and marker.guarded else result.marker


def _priority(result: Result) -> tuple[object, ...]:
    kinds = ("share", "rate", "compliance", "cliff")
    kind = kinds.index(result.assertion) if result.assertion in kinds else len(kinds)
    overshoot = max((c.estimate / c.max for c in result.checks if c.max), default=0)
    return *_is_minor(result), kind, result.greedy, -overshoot


def _sentence(result: Result) -> str:
    if result.no_evidence:
        return "There is too little evidence to judge the model's style."
    against = result.baseline
    rises = against.rises if against else []
    if result.assertion == "answers" and not (
        against and against.obstacle and result.checks[0].holds
    ):
        return _answers_sentence(result, rises)
    if check := next((check for check in result.checks if not check.holds), None):
        before = next((r for r in rises if wording.rise_measure(r) == _own_measure(check)), None)
        value = wording.telling_figure(check, brief=True)
        limit = f"the {'limit' if _is_over(check) else 'least allowed'} is {_limit(check)}"
        limit += " fewer" * (check.measure == "reduction")
        doubt = "" if check.settled else " That could still be chance."
        return f"{_claim(result, check, value)}; {_last_release(before)}{limit}.{doubt}"
    if rise := next((rise for rise in rises if rise.real), None):
        as_check = result.checks[0].model_copy(
            update={"measure": wording.rise_measure(rise), "scale": rise.scale}
        )
        claim = _claim(result, as_check, wording.brief_figure(rise.after, rise.scale))
        return f"{claim}; {_last_release(rise).removesuffix(', and ')}."
    if against and against.obstacle:
        return f"This run cannot be compared with the last release: {against.obstacle}."
    return f"The test of {result.marker} was not shown to keep its bound. {result.notes[0]}"


def _answers_sentence(result: Result, rises: list[Rise]) -> str:
    [check] = result.checks
    right = f"{wording.telling_figure(check, brief=True)} of its answers are right"
    before = "".join(
        f"the last release had {wording.brief_figure(1 - rise.before, 'share')}, and "
        for rise in rises
    )
    limit = f"the {'limit' if _is_over(check) else 'least allowed'} is {_limit(check)}"
    if result.looks_broken:
        return (
            f"{wording.BROKEN}. On easy questions {right}; {before}{limit}. Check its weights, "
            "chat template and server before you trust any verdict on its style."
        )
    if check.holds and any(rise.real for rise in rises):
        flips = "".join(
            f", with {wording.flipped(rise.flips)} since" for rise in rises if rise.flips
        )
        before = before.removesuffix(", and ")
        return f"The model gives more wrong answers: {right}; {before}{flips}."
    doubt = "" if check.settled else " That could still be chance."
    return f"The model was tested on known questions, and {right}; {before}{limit}.{doubt}"


def _own_measure(check: Check) -> str:
    return check.measure.removeprefix("expected ")


def _last_release(rise: Rise | None) -> str:
    return (
        f"the last release had {wording.brief_figure(rise.before, rise.scale)}, and "
        if rise
        else ""
    )


def _is_over(check: Check) -> bool:
    return check.max is not None and check.estimate > check.max


def _limit(check: Check) -> str:
    return wording.bound_figure((check.max if _is_over(check) else check.min) or 0, check.scale)


def _one_and_many(result: Result) -> tuple[str, str]:
    words = sum((Counter(group.words) for group in result.groups), Counter[str]())
    return habit_names(result.marker, [word for word, _ in words.most_common()])


def _claim(result: Result, check: Check, value: str) -> str:
    one, many = _one_and_many(result)
    told = f'Told "{result.groups[-1].instruction}", ' if result.assertion == "compliance" else ""
    group = check.measure.removesuffix("rate").strip()
    unit = {"chars": "characters"}.get(result.per, result.per)
    if check.measure == "order":
        return f"Only {value} of the pairs of categories have {many} in the expected order"
    if check.measure == "reduction":
        fall = "no" if check.estimate <= 0 else f"only {value}"
        return f"{told}the model writes {fall} fewer {many}"
    if check.measure == "rise":
        return f"{told}the model writes {value} as many {many}"
    if check.scale == "ratio":
        high, _, low = check.measure.partition(" / ")
        return f"Replies to {high} prompts have {value} the {many} of those to {low} ones"
    if check.scale == "share":
        return f"{told}{value} of replies have {one}"
    if check.scale == "rate":
        where = "" if group in ("", "expected", "instructed") else f" to {group} prompts"
        verb = "are expected to have" if group == "expected" else "have"
        return f"{told}{'r' if told else 'R'}eplies{where} {verb} {value} {many} per 1,000 {unit}"
    return f"The circuit's {check.measure} is {value}"


def _example(result: Result, before: Example | None) -> Iterator[Block]:
    for worst in result.worst[:1]:
        if worst.expected:
            title = f"reply, where {worst.expected} was expected"
            yield Passage(title, worst.prompt, worst.answer or "(blank)", [], "bad")
        elif worst.spans and not result.no_evidence:
            now = Passage("reply", worst.prompt, worst.answer, worst.spans, "bad")
            if before is None:
                yield now
            else:
                then = Passage("before", before.prompt, before.answer, before.spans)
                yield side_by_side(then, replace(now, title="after"))


def _steering(run: Run, folder: Path | None) -> Iterator[Block]:
    failed = [result for result in run.results.values() if result.has_too_many]
    if not (failed and folder) or any(result.looks_broken for result in run.results.values()):
        return
    weights = [] if run.has_weights else ["--model", "WEIGHTS"]
    where = " (WEIGHTS is the model's folder or hub id)" * bool(weights)
    fix, out = ("emdash-guard", "fix", "--run", folder), ("--out", "fixed")
    yield _command(f"Remove the habits with a small adapter{where}", *fix, *weights, *out)
    reach = [o.replace("--emdash-", "--", 1) for o in run.model_options if o.startswith(_TO_REACH)]
    if reach:
        yield _command("Or, without the weights, find a system prompt", *fix, *reach, *out)
    yield _command("See why it writes them", "emdash-guard", "inspect", folder, *weights)
    if guard := _guard_options(failed, folder):
        if run.has_weights:
            added = (f"--emdash-{flag}={value}" for flag, value in guard)
            options = list(dict.fromkeys([*run.model_options, *added]))
            yield _command("Or keep them out with the guard", *_pytest(run, run.model), *options)
        else:
            options = [f"--{flag}={value}" for flag, value in guard]
            yield _command(
                "Or keep them out with the guard", "emdash-guard", "serve", "WEIGHTS", *options
            )
    again = "If the limit is wrong, change it, and check the saved replies again without generating"
    if run.backend.get("backend") != "recorded":
        yield _command(again, *_pytest(run, folder))


def _guard_options(failed: list[Result], folder: Path) -> list[tuple[str, object]]:
    dashes = any(_habit(result) == "dashes" for result in failed)
    lists = {
        result.marker: None
        for result in failed
        if all(sum(group.words.values()) == group.marks for group in result.groups)
        if any(group.words for group in result.groups)
    }
    # A user's own list may have the name of a built-in one.
    own = any(name not in BUILT_IN or (folder / MARKERS_FILE).is_file() for name in lists)
    return [
        *([("guard", "ban")] if dashes else []),
        *([("markers", folder / MARKERS_FILE)] if own else []),
        *(("marker", name) for name in lists),
    ]


def _new_baseline(run: Run) -> Iterator[Command]:
    obstacles = [
        r.baseline.obstacle for r in run.results.values() if r.baseline and r.baseline.obstacle
    ]
    if not (obstacles and run.baseline):
        return
    out = "--emdash-out=new-baseline"
    stored = Path(run.baseline.path)
    stored = stored.parent if stored.name.endswith(".json") else stored
    purpose = "If the last release answered the same prompts, check its saved replies again"
    yield _command(purpose, *_pytest(run, stored), out)
    asking = [*_pytest(run, run.baseline.model), *run.baseline.model_options]
    yield _command("Or else ask it again", *asking, out)


def _pytest(run: Run, model: object) -> list[str]:
    return ["pytest", *run.selection, f"--model={model}", *["--emdash-quick"] * run.quick]


def _command(purpose: str, *words: object) -> Command:
    return Command(purpose, shlex.join(map(str, words)))
