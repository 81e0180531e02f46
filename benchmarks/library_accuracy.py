"""Precision and recall of the library's markers, on real text that they were not tuned on.

python -m benchmarks.library_accuracy [--data FOLDER] [--errors]

library_labels.json holds digests of the passages, which a model labelled against the definitions
in docs/markers.md without being shown what the markers had found. Recall is measured on the
`random` passages, which were drawn with no use of the markers. Precision adds the `flagged` ones,
which are a random sample of what each marker found.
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

from benchmarks.real_outputs import Output, add_data_option, read_all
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


def passages(outputs: list[Output], marker: str) -> Iterator[Passage]:
    for output in outputs:
        if marker in WHOLE_ANSWER:
            yield Passage(output, 0, len(output.text))
        else:
            unit = _LINE if marker in BY_LINE else _SENTENCE
            yield from (Passage(output, *match.span()) for match in unit.finditer(output.text))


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
    outputs = read_all(arguments.data)
    print(f"{'marker':14} {'part':9} {'random':>6}  {'precision (95% interval)':34} recall")
    for labels in json.loads(LABELS.read_text()):
        marker = labels["marker"]
        known = {passage.digest: passage for passage in passages(outputs, marker)}
        drawn, flagged, yes = (set(labels[key].split()) for key in ("random", "flagged", "yes"))
        if missing := (drawn | flagged) - known.keys():
            print(f"{marker:14} {len(missing)} labelled passages are not in {arguments.data}")
            continue
        found = {digest for digest in drawn | flagged if known[digest].is_flagged(marker)}
        precision = share(len(found & yes), len(found))
        recall = share(len(drawn & yes & found), len(drawn & yes))
        print(f"{marker:14} {labels['part']:9} {len(drawn):6}  {precision:34} {recall}")
        for digest in sorted(found ^ yes) if arguments.errors else ():
            print("   ", "wrong " if digest in found else "missed", repr(known[digest].text[:300]))


if __name__ == "__main__":
    main()
