"""Counters on vLLM's /metrics, which show how often the habit appears in production."""

from collections import Counter as Counts
from collections.abc import Sequence

from prometheus_client import Counter

from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.steering.steering import Steering

_STEERING = ["circuit", "guard", "words"]
_REQUESTS = Counter("emdash_requests", "Requests accepted, by their steering.", _STEERING[:2])
_ANSWERS = Counter("emdash_answers", "Finished answers.", _STEERING)
_CHARACTERS = Counter("emdash_characters", "Characters of prose in finished answers.", _STEERING)
_MARKS = Counter("emdash_marks", "Marks in finished answers.", ["marker", *_STEERING])
_INTERVENTIONS = Counter(
    "emdash_interventions",
    "Times that the guard banned the likeliest token, or took back a dash or a word.",
    ["kind", *_STEERING],
)


def counted_markers(served: Steering) -> list[Marker]:
    circuit = served.circuit.find_markers() if served.circuit else []
    markers = [BUILT_IN["em_dash"], BUILT_IN["any_dash"], *circuit, *served.words]
    return list({marker.name: marker for marker in markers}.values())


def count_request(steering: Steering) -> None:
    _REQUESTS.labels(*_labels(steering)[:2]).inc()


def count_answer(
    steering: Steering, answer: str, markers: Sequence[Marker], interventions: Counts[str]
) -> None:
    labels, document = _labels(steering), Document(answer)
    _ANSWERS.labels(*labels).inc()
    _CHARACTERS.labels(*labels).inc(document.size("chars"))
    for marker in markers:
        _MARKS.labels(marker.name, *labels).inc(document.count(marker))
    for kind in ("dashes", "words"):
        _INTERVENTIONS.labels(kind, *labels).inc(interventions[kind])


def _labels(steering: Steering) -> tuple[str, str, str]:
    circuit = {0.0: "off", 1.0: "on"}.get(steering.strength, "partial")
    return circuit, steering.guard or "off", "on" if steering.words else "off"
