"""The public Python API: running a suite, counting marks, steering a model, and training one."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from emdash_guard.errors import EmdashError, InputError, did_you_mean
from emdash_guard.markers.built_in import find_marker, with_built_in
from emdash_guard.markers.document import Counting, Document, Unit, is_answer
from emdash_guard.markers.language import ENGLISH, language_of, main_language
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.mojibake import hides_marks, too_many_garbled
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Tally

if TYPE_CHECKING:
    from emdash_guard.run_suite import run_suite
    from emdash_guard.steering.guard.processor import GuardLogitsProcessor
    from emdash_guard.steering.own_generate import steer
    from emdash_guard.training import HabitCallback, habit_reward

__all__ = [
    "EmdashError",
    "GuardLogitsProcessor",
    "HabitCallback",
    "count",
    "habit_reward",
    "rate",
    "read_markers",
    "run_suite",
    "share",
    "steer",
]

_LAZY = {
    "run_suite": "run_suite",
    "steer": "steering.own_generate",
    "GuardLogitsProcessor": "steering.guard.processor",
    "HabitCallback": "training",
    "habit_reward": "training",
}

Markers = str | Path | Iterable[str | Path] | Mapping[str, Marker] | None
"""A markers file, several, or what `read_markers` gave."""


def __getattr__(name: str) -> Any:
    """These are imported on first use, so that counting needs neither the gate nor torch."""
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"emdash_guard.{_LAZY[name]}"), name)


def read_markers(*files: str | Path) -> Mapping[str, Marker]:
    """A team's markers, read once, to pass as `markers` to many calls."""
    from emdash_guard.config import markers

    return markers.read_markers(*map(Path, files))


def count(
    text: str, marker: str = "em_dash", counting: Counting = "prose", *, markers: Markers = None
) -> int:
    """The marks in one text."""
    _require("counting", counting, Counting)
    return Document(text, counting).count(_find(marker, markers))


def rate(
    answers: Iterable[str],
    marker: str = "em_dash",
    per: Unit = "chars",
    counting: Counting = "prose",
    *,
    markers: Markers = None,
) -> float:
    """Marks per 1,000 units, pooled over the answers."""
    return intervals.rate(_tally(answers, _find(marker, markers), per, counting), None).value


def share(
    answers: Iterable[str],
    marker: str = "em_dash",
    counting: Counting = "prose",
    *,
    markers: Markers = None,
) -> float:
    """The share of answers with at least one mark."""
    return intervals.share(_tally(answers, _find(marker, markers), "chars", counting), None).value


def _find(name: str, markers: Markers) -> Marker:
    if markers is None:
        return find_marker(name)
    if not isinstance(markers, Mapping):
        markers = read_markers(*([markers] if isinstance(markers, str | Path) else markers))
    if not all(isinstance(marker, Marker) for marker in markers.values()):
        raise InputError("`markers` takes a markers file, several, or what read_markers() gave.")
    return find_marker(name, with_built_in(markers))


def _tally(answers: Iterable[str], marker: Marker, per: Unit, counting: Counting) -> Tally:
    _require("unit", per, Unit)
    _require("counting", counting, Counting)
    texts = [answers] if isinstance(answers, str) else answers
    documents = [d for text in texts if is_answer(d := Document(text, counting), marker)]
    if marker.english_only:
        documents = _in_english(documents, marker)
    if marker.guarded:
        _require_sound_decoding(documents, marker)
    sizes = [document.size(per) for document in documents]
    if not any(sizes):
        raise InputError("No evidence: there is no answer to measure.")
    return Tally.of([document.count(marker) for document in documents], sizes, range(len(sizes)))


def _in_english(documents: list[Document], marker: Marker) -> list[Document]:
    languages = [language_of(document.prose.text) for document in documents]
    main = main_language(languages)
    english = [d for d, one in zip(documents, languages, strict=True) if (one or main) == ENGLISH]
    if documents and not english:
        raise InputError(
            f"No evidence: {marker.name} is English only, and the answers are in {main}."
        )
    return english


def _require_sound_decoding(documents: list[Document], marker: Marker) -> None:
    signs = [sign for document in documents if (sign := hides_marks(document.text))]
    if too_many_garbled(len(signs), sum(document.count(marker) > 0 for document in documents)):
        raise InputError(
            f"No evidence: {len(signs):,} of {len(documents):,} answers are garbled, which hides "
            f"their dashes. The first holds {signs[0]}."
        )


def _require(what: str, given: str, choices: object) -> None:
    if given not in get_args(choices):
        raise InputError(f"Unknown {what} '{given}'. {did_you_mean(given, get_args(choices))}")
