"""The public Python API: counting marks in text, and steering a model. All else is internal."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, get_args

from emdash_guard.errors import EmdashError, InputError, did_you_mean
from emdash_guard.gate.evidence import is_answer
from emdash_guard.gate.loading import find_marker
from emdash_guard.markers.document import Counting, Document, Unit
from emdash_guard.stats import intervals
from emdash_guard.stats.tally import Tally

if TYPE_CHECKING:
    from emdash_guard.steering.own_generate import GuardLogitsProcessor, steer

__all__ = ["EmdashError", "GuardLogitsProcessor", "count", "rate", "share", "steer"]


def __getattr__(name: str) -> Any:
    """Steering is imported on use, so that counting needs no torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from emdash_guard.steering import own_generate

    return getattr(own_generate, name)


def count(text: str, marker: str = "em_dash", counting: Counting = "prose") -> int:
    """The marks in one text."""
    _require("counting", counting, Counting)
    return Document(text, counting).count(find_marker(marker))


def rate(
    answers: Iterable[str],
    marker: str = "em_dash",
    per: Unit = "chars",
    counting: Counting = "prose",
) -> float:
    """Marks per 1,000 units, pooled over the answers."""
    return intervals.rate(_tally(answers, marker, per, counting), None).value


def share(answers: Iterable[str], marker: str = "em_dash", counting: Counting = "prose") -> float:
    """The share of answers with at least one mark."""
    return intervals.share(_tally(answers, marker, "chars", counting), None).value


def _tally(answers: Iterable[str], name: str, per: Unit, counting: Counting) -> Tally:
    _require("unit", per, Unit)
    _require("counting", counting, Counting)
    marker = find_marker(name)
    texts = [answers] if isinstance(answers, str) else answers
    documents = [d for text in texts if is_answer(d := Document(text, counting), marker)]
    sizes = [document.size(per) for document in documents]
    if not any(sizes):
        raise InputError("No evidence: there is no answer to measure.")
    return Tally.of([document.count(marker) for document in documents], sizes, range(len(sizes)))


def _require(what: str, given: str, choices: object) -> None:
    if given not in get_args(choices):
        raise InputError(f"Unknown {what} '{given}'. {did_you_mean(given, get_args(choices))}")
