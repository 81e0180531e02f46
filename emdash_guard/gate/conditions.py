"""What two runs of a test must share before their figures can be compared."""

from collections.abc import Mapping
from dataclasses import asdict

from emdash_guard.gate.assertions.base import Group
from emdash_guard.gate.case import Case
from emdash_guard.model.digests import digest, effective
from emdash_guard.model.exchange import Sampling

_SHOWN = 60


def conditions_of(case: Case) -> dict[str, str]:
    """Bounds, seeds and numbers of samples may differ, and are not among them."""
    if case.contexts and case.dial:
        contexts = digest([each.model_dump() for each in case.contexts.contexts])
        return {"contexts": f"#{contexts[:10]}", "dial": case.dial.digest()[:8]}
    test, watched = case.test, case.watched
    neutral = asdict(Sampling())
    sampling = asdict(effective(case.decoding.sampling))
    changed = [f"{key} {value:g}" for key, value in sampling.items() if value != neutral[key]]
    measure = f"{test.assertion.reading or ''} {case.scale}".strip()
    conditions = {
        "run": "quick" if case.is_quick else "full",
        "prompts": ", ".join(sorted(map(_prompts, watched))),
        "instruction": _brief(watched[0].instruction),
        "system": _brief(test.system),
        "format": test.format,
        "template_args": _brief(sorted(test.template_args.items())),
        "decoding": ", ".join(changed)
        if sampling["temperature"]
        else " ".join(["greedy", *changed]),
        "max_tokens": str(test.max_tokens),
        "reasoning": f"{test.reasoning_effort or 'least'}, {test.reasoning_tokens} tokens",
        "counting": test.counting,
        "marker": f"{case.marker.name} {_brief(case.marker_definition)}".strip(),
        "measure": f"{measure} per {test.assertion.per}" if case.scale == "rate" else measure,
        "dial": case.dial.digest()[:8] if case.dial else "",
    }
    return {name: value for name, value in conditions.items() if value}


def differences(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    differing = [name for name in {**now, **then} if then.get(name) != now.get(name)]
    # A quick run's fewer prompts and tokens go without saying.
    names = ["run"] if "run" in differing else differing
    return [
        f"{name} ({then.get(name, 'none')} then; {now.get(name, 'none')} now)" for name in names
    ]


def _prompts(group: Group) -> str:
    distinct = sorted({tuple((m.role, m.content) for m in p.turns) for p in group.prompts})
    return f"{group.name}: {len(distinct)} #{digest(distinct)[:10]}"


def _brief(value: object) -> str:
    text = repr(value) if value else ""
    return text if len(text) <= _SHOWN else f"#{digest(value)[:10]}"
