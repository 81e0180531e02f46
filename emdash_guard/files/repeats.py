"""Counting a reply once, in a log that stores a conversation again each time that it grows."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from emdash_guard.files.conversations import Turn
from emdash_guard.files.replies import StoredReply
from emdash_guard.files.scratch import scratch


class Repeats:
    """Remembers each exchange, and how many turns came after it.

    A reply is a repeat only where one row continues another. Rows that are equal, or that merely
    open alike, are separate conversations.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def new(self, replies: list[StoredReply], conversation: object) -> list[StoredReply]:
        """Those of one row's replies that no other row gave. `conversation` is its id, if any."""
        placed = [(reply, reply.place) for reply in replies if reply.place and reply.answer]
        if not placed or any(place.turns is not placed[0][1].turns for _, place in placed):
            return replies
        turns = placed[0][1].turns
        questions = list(_questions(turns))
        keys = [hash((conversation, questions[p.at], r.answer.strip())) for r, p in placed]
        after = [len(turns) - 1 - place.at for _, place in placed]
        counted = -1
        for number, key in enumerate(keys):
            query = "SELECT most_after, after_as_last FROM seen WHERE key = ?"
            if not (seen := self._database.execute(query, (key,)).fetchone()):
                break
            continues_a_row = seen[1] is not None and after[number] > seen[1]
            opens_a_row = number == len(keys) - 1 and after[number] < seen[0]
            if continues_a_row or opens_a_row:
                counted = placed[number][1].at
        as_last = [*[None] * (len(keys) - 1), after[-1]]
        self._database.executemany(
            "INSERT INTO seen VALUES (?1, ?2, ?3) ON CONFLICT (key) DO UPDATE SET"
            " most_after = max(most_after, ?2), after_as_last = coalesce(after_as_last, ?3)",
            zip(keys, after, as_last, strict=True),
        )
        return [reply for reply in replies if not reply.place or reply.place.at > counted]


@contextmanager
def remembering_repeats() -> Iterator[Repeats]:
    with scratch("seen (key INTEGER PRIMARY KEY, most_after, after_as_last)") as database:
        yield Repeats(database)


def _questions(turns: list[Turn]) -> Iterator[str]:
    """For each turn, the user's turn that last came before it."""
    question = ""
    for turn in turns:
        question = turn.text.strip() if turn.role == "user" else question
        yield question
