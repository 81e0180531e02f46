"""A temporary database, for what must be remembered of a file that may not fit in memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from emdash_guard.errors import InputError


@contextmanager
def scratch(table: str) -> Iterator[sqlite3.Connection]:
    """A database with this one table. SQLite moves it to disk as it grows, and deletes it after."""
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.execute(f"CREATE TABLE {table}")
            yield database
    except sqlite3.OperationalError as error:
        raise InputError(
            f"Reading this file needs room in the temporary folder ({error}). "
            "Free some, or set TMPDIR to another folder."
        ) from None
