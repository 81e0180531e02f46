"""How a response was asked for. Responses under different settings are never pooled."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from emdash_guard.files.asked import Asked
from emdash_guard.files.record import Record
from emdash_guard.files.selecting import field_label
from emdash_guard.model.exchange import Sampling

Setting = tuple[tuple[str, str], ...]
"""(facet, value) pairs. A facet that the record does not state is absent; one not in use is ''."""

_NEUTRAL = asdict(Sampling())
_NONE_UNLESS_STATED = {"system": "", "instruction": ""}
_FEWEST_WITH_INSTRUCTION = 3


def read_setting(record: Record, asked: Asked) -> Setting:
    facets = {}
    if (form := str(record.get("format")).strip().casefold()) in ("chat", "raw"):
        facets["format"] = form
    sampling = record.get("sampling")
    if not isinstance(sampling, dict):
        sampling = {name: record.get(name) for name in _NEUTRAL}
    if decoding := _decoding(sampling):
        facets["decoding"] = decoding
    if budget := record.get("max_tokens"):
        facets["max_tokens"] = _number(budget)
    if system := [turn.text.strip() for turn in asked.turns if turn.role == "system"]:
        facets["system"] = "\n".join(system)
    elif record.has("messages"):
        facets["system"] = ""
    for name in ("reasoning_effort", "template_args"):
        if record.has(name) and form != "raw":  # a raw completion uses no chat template
            facets[name] = field_label(record.get(name) or "")
    return tuple(facets.items())


def differences(a: Setting, b: Setting) -> list[str]:
    """The facets that both state, with different values."""
    first, second = _NONE_UNLESS_STATED | dict(a), _NONE_UNLESS_STATED | dict(b)
    return [facet for facet, value in first.items() if second.get(facet, value) != value]


def unstated(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    """The facets that one side uses, and of which the other says nothing."""
    one_sided = a.keys() ^ b.keys()
    return [f for f, v in {**a, **b}.items() if v and f in one_sided - _NONE_UNLESS_STATED.keys()]


def describe(setting: Mapping[str, str]) -> str:
    def phrase(facet: str, value: str) -> str:
        if facet in ("format", "decoding"):
            return value
        return f"{value} tokens" if facet == "max_tokens" else f"{facet} {excerpt(value)}"

    return ", ".join(phrase(facet, value) for facet, value in setting.items() if value)


def excerpt(text: str) -> str:
    text = " ".join(text.split())
    return f'"{text}"' if len(text) <= 70 else f'"{text[:67]}..."'


def split_instructions(prompts: Collection[str]) -> dict[str, tuple[str, str]]:
    """Each of a run's prompts as (the prompt proper, the instruction that a test added).

    A run stores the two joined by a blank line. An ending is taken for an instruction when the
    rest was also asked alone, or when several prompts share it.
    """
    endings = Counter(ending for prompt in prompts for _, ending in _cuts(prompt))

    def split(prompt: str) -> tuple[str, str]:
        cuts = list(_cuts(prompt))
        alone = (cut for cut in cuts if cut[0] in prompts)
        shared = (cut for cut in cuts if endings[cut[1]] >= _FEWEST_WITH_INSTRUCTION)
        return next(alone, None) or next(shared, (prompt, ""))

    return {prompt: split(prompt) for prompt in prompts}


def _cuts(prompt: str) -> Iterator[tuple[str, str]]:
    paragraphs = prompt.rsplit("\n\n", 8)
    for at in range(1, len(paragraphs)):
        yield "\n\n".join(paragraphs[:at]).strip(), "\n\n".join(paragraphs[at:])


def _decoding(sampling: Mapping[str, Any]) -> str:
    stated = {name: _number(value) for name, value in sampling.items() if value not in (None, "")}
    parts = [
        f"{name} {value}"
        for name, value in sorted(stated.items())
        if value != _number(_NEUTRAL.get(name))
    ]
    return ", ".join(["greedy", *parts] if stated.get("temperature") == "0" else parts)


def _number(value: Any) -> str:
    """The same for 1, 1.0 and a table's '1.0'."""
    try:
        return f"{float(value):g}"
    except (TypeError, ValueError, OverflowError):
        return field_label(value)
