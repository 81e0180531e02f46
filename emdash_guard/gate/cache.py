"""Responses kept between runs, in one SQLite file that several processes may share."""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from emdash_guard.errors import EmdashError
from emdash_guard.model.digests import digest
from emdash_guard.model.exchange import Response

FORMAT = 1
_LOCK_WAIT_SECONDS = 60
# The scope's column keeps its released name.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS responses (
    shelf TEXT, request TEXT, response BLOB, checksum TEXT, stored REAL,
    PRIMARY KEY (shelf, request)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class CacheError(EmdashError):
    """The response cache cannot be read or written."""


class ResponseCache:
    """Responses by scope (what answered) and request key. Each write is committed at once."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.expanduser() / "responses.sqlite"
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # No write-ahead log: it fails on the network file systems that clusters keep homes on.
            self._db = sqlite3.connect(
                self.path, _LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def get(self, scope: str, keys: Iterable[str]) -> dict[str, Response]:
        """The stored responses among `keys`. One that fails its checksum counts as absent."""
        query = (
            "SELECT CAST(response AS BLOB), CAST(checksum AS BLOB) FROM responses "
            "WHERE shelf = ? AND request = ?"
        )
        found = {}
        with self._explained():
            for key in keys:
                for stored, checksum in self._db.execute(query, (scope, key)).fetchall():
                    if stored and checksum == _checksum(scope, key, stored).encode():
                        found[key] = _parse(stored)
        return found

    def put(self, scope: str, key: str, response: Response) -> None:
        # Only answers are kept, so format 1 needs no field for a fault.
        fields = {name: value for name, value in asdict(response).items() if name != "fault"}
        stored = json.dumps(fields).encode()
        row = (scope, key, stored, _checksum(scope, key, stored), time.time())
        with self._explained():
            self._db.execute("INSERT OR REPLACE INTO responses VALUES (?, ?, ?, ?, ?)", row)

    def discard(self, scope: str, before: float) -> None:
        """Forget what was put in a scope before a time."""
        with self._explained():
            self._db.execute(
                "DELETE FROM responses WHERE shelf = ? AND stored < ?", (scope, before)
            )

    def scopes(self, prefix: str) -> list[str]:
        """The scopes that begin with `prefix`, which must hold no wildcard."""
        query = "SELECT DISTINCT shelf FROM responses WHERE shelf GLOB ?"
        with self._explained():
            return [scope for (scope,) in self._db.execute(query, (f"{prefix}*",))]

    def keys(self, scope: str) -> list[str]:
        query = "SELECT request FROM responses WHERE shelf = ?"
        with self._explained():
            return [key for (key,) in self._db.execute(query, (scope,))]

    def remove(self, scope: str, keys: Iterable[str]) -> None:
        query = "DELETE FROM responses WHERE shelf = ? AND request = ?"
        with self.transaction():
            self._db.executemany(query, ((scope, key) for key in keys))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the writes that are made inside it together."""
        with self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def close(self) -> None:
        self._db.close()

    def _prepare(self) -> None:
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise CacheError(
                f"The response cache {self.path} has format {found}, and this release knows "
                f"format {FORMAT}. Upgrade emdash-guard, or use another cache folder."
            )
        self._db.execute("PRAGMA synchronous = NORMAL")
        if found < FORMAT:
            self._db.executescript(_SCHEMA)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                advice = "It is damaged: delete it, and its responses will be generated again."
            else:
                advice = "Check its disk's free space and permissions, or use another cache folder."
            raise CacheError(
                f"Cannot use the response cache {self.path}: {error}. {advice}"
            ) from error


def _checksum(scope: str, key: str, stored: bytes) -> str:
    return digest([scope, key, stored.decode("latin-1")])


def _parse(stored: bytes) -> Response:
    fields = json.loads(stored)
    dial = fields.pop("dial")
    return Response(**fields, dial=None if dial is None else tuple(dial))
