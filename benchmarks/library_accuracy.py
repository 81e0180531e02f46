"""Precision and recall of the library's markers, on real text that they were not tuned on.

python -m benchmarks.library_accuracy [--data FOLDER] [--errors]

library_labels.json holds digests of passages, which a model labelled against the definitions in
docs/markers.md. Recall is measured on passages that were drawn with no use of the markers, and
labelled without seeing what the markers had found. These are the `random` ones, or every passage
of the set of `answers` that `read` names. Precision adds the `flagged` passages, which are a
random sample of what the marker found in other answers. `part` says where they all came from.
"""

import argparse
import hashlib
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from scipy.stats import binomtest

from benchmarks.real_outputs import (
    CHAT_HABITS,
    RECORDED,
    Output,
    add_data_option,
    read_all,
    read_outputs,
)
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document

LABELS = Path(__file__).with_name("library_labels.json")
WHOLE_ANSWER = (
    *("opener", "preamble", "apology", "ai_disclaimer"),
    *("closing_offer", "upbeat_conclusion", "stock_names"),
)
BY_LINE = ("emoji", "numbered", "bold_label", "staccato")

_SENTENCE = re.compile(r"\S(?:[^.!?\n]|[.!?](?![\"”’*)]*\s))*[.!?]*[\"”’*)]*")
_LINE = re.compile(r"\S.*")
_ANSWER = re.compile(r"(?s).+")


class Passage(NamedTuple):
    output: Output
    start: int
    end: int

    @property
    def digest(self) -> str:
        place = f"{self.start} {self.end} {self.output.text}"
        return hashlib.sha256(place.encode()).hexdigest()[:8]

    @property
    def text(self) -> str:
        return self.output.text[self.start : self.end]

    def is_flagged(self, marker: str) -> bool:
        spans = _document(self.output.text).spans(BUILT_IN[marker])
        return any(self.start <= start < self.end for start, _ in spans)


@cache
def _document(text: str) -> Document:
    return Document(text)


def unit_of(marker: str) -> re.Pattern[str]:
    return _ANSWER if marker in WHOLE_ANSWER else _LINE if marker in BY_LINE else _SENTENCE


def passages(outputs: list[Output], marker: str) -> Iterator[Passage]:
    for output in outputs:
        matches = unit_of(marker).finditer(output.text)
        yield from (Passage(output, *match.span()) for match in matches)


def share(right: int, total: int) -> str:
    if not total:
        return "no cases"
    low, high = binomtest(right, total).proportion_ci(method="wilson")
    return f"{right / total:.0%} ({right} of {total}; {low:.0%} to {high:.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--errors", action="store_true", help="print each disagreement")
    arguments = parser.parse_args()
    outputs = read_all(arguments.data) + read_outputs(RECORDED, CHAT_HABITS)
    stored = json.loads(LABELS.read_text())
    by_unit = {unit_of(labels["marker"]): labels["marker"] for labels in stored["markers"]}
    indexes = {unit: {p.digest: p for p in passages(outputs, m)} for unit, m in by_unit.items()}
    print(f"{'marker':20} {'part':9} {'random':>6}  {'precision (95% interval)':34} recall")
    for labels in stored["markers"]:
        marker = labels["marker"]
        known = indexes[unit_of(marker)]
        drawn, flagged, yes = (set(labels.get(k, "").split()) for k in ("random", "flagged", "yes"))
        for digest in stored["answers"].get(labels.get("read"), "").split():
            answer = indexes[_ANSWER].get(digest)
            drawn |= {p.digest for p in passages([answer.output], marker)} if answer else {digest}
        if missing := (drawn | flagged) - known.keys():
            print(f"{marker:20} {len(missing)} labelled passages are not in {arguments.data}")
            continue
        found = {digest for digest in drawn | flagged if known[digest].is_flagged(marker)}
        precision = share(len(found & yes), len(found))
        recall = share(len(drawn & yes & found), len(drawn & yes))
        print(f"{marker:20} {labels['part']:9} {len(drawn):6}  {precision:34} {recall}")
        for digest in sorted(found ^ yes) if arguments.errors else ():
            print("   ", "wrong " if digest in found else "missed", repr(known[digest].text[:300]))


if __name__ == "__main__":
    main()
