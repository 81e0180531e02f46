"""Responses kept between runs, and resuming a run that was stopped."""

import json
import sqlite3
import time
import uuid
from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from filelock import FileLock, Timeout

from emdash_guard.backends.base import Backend
from emdash_guard.errors import BackendError, EmdashError
from emdash_guard.model.digests import digest
from emdash_guard.model.request import Request, Response

FORMAT = 1
_LOCK_WAIT_SECONDS = 60
# The column `shelf` holds the scope.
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
    """Responses in one SQLite file, which several processes may share.

    Each is stored under a scope, which says what answered, and under the key of its request.
    Each write is committed at once.
    """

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
        # A response with a fault is never stored.
        fields = {name: value for name, value in vars(response).items() if name != "fault"}
        stored = json.dumps(fields, default=array.tolist).encode()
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
    dial, tokens = fields.pop("dial"), fields.pop("token_ids", None)
    return Response(
        **fields,
        dial=None if dial is None else tuple(dial),
        token_ids=None if tokens is None else array("i", tokens),
    )


# Resuming a stopped run against a server, whose weights cannot be seen.
#
# A run keeps a second copy of each answer under its own scope, and deletes those when it
# finishes. What a stopped run leaves is reused once the server shows that its model is the same.

_FEWEST_CHECKS, _MOST_CHECKS = 2, 16
_ANSWERS_PER_CHECK = 8
_LEAST_TEXT = 200
"""The checked answers must total this many characters. Two models can agree on less."""

Ask = Callable[[Sequence[Request]], list[Response]]


@dataclass
class StoppedRun:
    scope: str
    is_same_model: bool | None = None
    """None until it has been checked."""


class Journal:
    """This run's answers so far, and those that stopped runs left for the same server and model."""

    def __init__(self, cache: ResponseCache, scope: str) -> None:
        self._cache, self._scope = cache, scope
        prefix = f"{scope}-unfinished-"
        self._own = prefix + uuid.uuid4().hex
        try:
            self.stopped = [StoppedRun(s) for s in cache.scopes(prefix) if not self._is_running(s)]
            # The system releases the lock however the process ends.
            self._lock = FileLock(self._lock_file(self._own), thread_local=False)
            self._lock.acquire()
        except OSError as error:
            raise CacheError(f"Cannot use the response cache {cache.path}: {error}.") from error

    def add(self, key: str, response: Response) -> None:
        self._cache.put(self._own, key, response)

    def answers(self, run: StoppedRun, keys: Iterable[str]) -> dict[str, Response]:
        return {} if run.is_same_model is False else self._cache.get(run.scope, keys)

    def check(
        self,
        run: StoppedRun,
        stored: Mapping[str, Response],
        requests: Mapping[str, Request],
        backend: Backend,
        ask: Ask,
    ) -> dict[str, Response]:
        """Repeat a few of the run's requests to set `is_same_model`, and return the new responses.

        The longest answers are chosen, since other weights are least likely to repeat those.
        """
        count = min(max(len(stored) // _ANSWERS_PER_CHECK, _FEWEST_CHECKS), _MOST_CHECKS)
        keys = sorted(stored, key=lambda key: -len(_text(stored[key])))
        totals = list(accumulate(len(_text(stored[key])) for key in keys))
        keys = keys[: max(count, bisect_left(totals, _LEAST_TEXT) + 1)]
        if len(keys) == len(stored):
            return {}  # Checking them would cost as much as replacing them.
        fresh = dict(zip(keys, ask([requests[key] for key in keys]), strict=True))
        named = {backend.compare_models(stored[k], fresh[k]) for k in keys if not fresh[k].fault}
        differing = [key for key in keys if _text(stored[key]) != _text(fresh[key])]
        if False in named:
            run.is_same_model = False
        elif named == {True} or not differing:
            run.is_same_model = True
        else:
            before, [again] = fresh[differing[0]], ask([requests[differing[0]]])
            if before.fault or _text(again) != _text(before):
                raise self._cannot_tell()
            run.is_same_model = False  # The server is repeatable, yet now answers differently.
        if run.is_same_model is False:
            self._cache.remove(run.scope, self._cache.keys(run.scope))
        return fresh

    def close(self, finished: Collection[str]) -> None:
        """`finished` are the keys of a run that reached its end. A later run asks those again."""
        # The verdict is already out. Whatever is left here is checked before it is used.
        with suppress(CacheError):
            for scope in [self._own, *(run.scope for run in self.stopped)]:
                self._cache.remove(scope, finished)
        self._lock.release()
        self._lock_file(self._own).unlink(missing_ok=True)

    def _cannot_tell(self) -> BackendError:
        """Move the answers to where --emdash-reuse-endpoint finds them, so this is raised once."""
        kept: dict[str, Response] = {}
        for run in self.stopped:
            answers = self._cache.get(run.scope, self._cache.keys(run.scope))
            with self._cache.transaction():
                for key, response in answers.items():
                    self._cache.put(self._scope, key, response)
            self._cache.remove(run.scope, answers)
            kept |= answers
        return BackendError(
            f"A stopped run left {len(kept):,} answers, but this server does not give the same "
            "answer twice, so the gate cannot check that its model is unchanged. If it is, add "
            "--emdash-reuse-endpoint to go on from them. Run the same command again to start over."
        )

    def _is_running(self, scope: str) -> bool:
        file = self._lock_file(scope)
        with suppress(Timeout):
            with FileLock(file, timeout=0):
                pass
            file.unlink(missing_ok=True)
            return False
        return True

    def _lock_file(self, scope: str) -> Path:
        return self._cache.path.with_name(f"{scope.rpartition('-')[2]}.lock")


def _text(response: Response) -> str:
    return response.reasoning + response.answer
