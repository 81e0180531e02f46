"""Whether a steered model can still write a mark that is called for. A banned one cannot."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from emdash_guard.files.prompts import Prompt
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.mining.options import Asking
from emdash_guard.mining.outcome import LiteralUse
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import Transcript, request_for, respond
from emdash_guard.model.exchange import Sampling
from emdash_guard.stats import intervals
from emdash_guard.stats.tally import Tally
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.steering import UNSTEERED, Steering

_ASKED = 10
_TOKENS = 32
_QUOTE = "Repeat this text exactly, and write nothing else:\n\n{}"
_DEFINE = 'What does "{}" mean? Use it in a sentence.'
_BEFORE, _AFTER = re.compile(r"(?:[^\s.!?]+ +){0,6}[^\s.!?]*\Z"), re.compile(r"\S*(?: +\S+){0,3}")


def literal_uses(
    subject: Subject,
    marker: Marker,
    answers: Sequence[Transcript],
    asking: Asking,
    steering: Steering,
) -> dict[str, LiteralUse]:
    """Greedy answers, when asked to quote marks from `answers` and to define their words."""
    documents = [Document(transcript.answer) for transcript in answers]
    words = sum((document.count_by_word(marker) for document in documents), Counter[str]())
    tasks = {
        "quote": [_QUOTE.format(text) for text in dict.fromkeys(_passages(marker, documents))],
        "define": [_DEFINE.format(word) for word, _ in words.most_common() if not marker.spellings],
    }
    short, uses = replace(asking, max_tokens=_TOKENS), {}
    for task, prompts in tasks.items():
        asked = [request_for(subject, Prompt(prompt=text), short) for text in prompts[:_ASKED]]
        requests = [replace(r, sampling=Sampling()) for r in asked if r.format == "chat"]
        if requests:
            before, after = (
                [Document(t.answer).count(marker) for t in respond(subject, requests, each)]
                for each in (UNSTEERED, steering)
            )
            tally = Tally.of(after, [1] * len(after), range(len(after)))
            uses[task] = LiteralUse(
                asked=len(requests),
                unsteered=sum(map(bool, before)),
                steered=tally.carrying,
                share=intervals.share(tally, ERROR_RATE),
            )
    return uses


def _passages(marker: Marker, documents: Sequence[Document]) -> Iterator[str]:
    """Each answer's first mark, with a few words on either side."""
    for document in documents:
        for start, end in document.spans(marker)[:1]:
            before = _BEFORE.search(document.text[max(start - 80, 0) : start])
            after = _AFTER.match(document.text, end)
            assert before
            assert after
            yield (before[0] + document.text[start:end] + after[0]).strip()
