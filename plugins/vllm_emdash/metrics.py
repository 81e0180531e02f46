"""Counters on vLLM's /metrics, which show how often the habit appears in production."""

from collections import Counter as Counts
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from prometheus_client import Counter

from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.fix_record import read_fix
from emdash_guard.steering.steering import Steering

_STEERING = ["adapter", "circuit", "guard", "words"]
_REQUESTS = Counter("emdash_requests", "Requests accepted, by their steering.", _STEERING[:3])
_ANSWERS = Counter("emdash_answers", "Finished answers.", _STEERING)
_CHARACTERS = Counter("emdash_characters", "Characters of prose in finished answers.", _STEERING)
_MARKS = Counter("emdash_marks", "Marks in finished answers.", ["marker", *_STEERING])
_INTERVENTIONS = Counter(
    "emdash_interventions",
    "Times that the guard banned the likeliest token, or took back a dash or a word.",
    ["kind", *_STEERING],
)


class Style(NamedTuple):
    """The base model or one adapter, as the metrics see it."""

    adapter: str
    """Empty for the base model, which Prometheus treats as no label."""
    markers: Sequence[Marker]

    @classmethod
    def of(cls, served: Steering, adapter: str, folder: Path | None) -> "Style":
        """An adapter that `fix` wrote adds its own habits to the markers that are counted."""
        circuit = served.circuit.find_markers() if served.circuit else []
        fixed = record.find_markers() if (record := read_fix(folder)) else []
        markers = [BUILT_IN["em_dash"], BUILT_IN["any_dash"], *fixed, *circuit, *served.words]
        return cls(adapter, list({marker.name: marker for marker in markers}.values()))


def count_request(style: Style, steering: Steering) -> None:
    _REQUESTS.labels(*_labels(style, steering)[:3]).inc()


def count_answer(style: Style, steering: Steering, answer: str, interventions: Counts[str]) -> None:
    labels, document = _labels(style, steering), Document(answer)
    _ANSWERS.labels(*labels).inc()
    _CHARACTERS.labels(*labels).inc(document.size("chars"))
    for marker in style.markers:
        _MARKS.labels(marker.name, *labels).inc(document.count(marker))
    for kind in ("dashes", "words"):
        _INTERVENTIONS.labels(kind, *labels).inc(interventions[kind])


def _labels(style: Style, steering: Steering) -> tuple[str, str, str, str]:
    circuit = {0.0: "off", 1.0: "on"}.get(steering.strength, "partial")
    return style.adapter, circuit, steering.guard or "off", "on" if steering.words else "off"
