"""Digests of requests and of files, from which seeds, cache keys and fingerprints are made."""

import hashlib
import json
import os
import re
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from platformdirs import user_cache_path

from emdash_guard.model import progress
from emdash_guard.model.request import Request, Sampling

_SHA256 = re.compile(r"[0-9a-f]{64}")
_BLOCK = 2**22
_WORTH_REMEMBERING = 2**24
# A second write within one tick of the file system's clock would leave the times unchanged.
_SETTLED_NS = 3 * 10**9


def digest(data: object) -> str:
    """The SHA-256 of plain data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=repr).encode()).hexdigest()


def seed_for(request: Request) -> int:
    """This sample's own seed. It has 31 bits, which every server takes."""
    turns = [(m.role, m.content) for m in request.messages]
    return int(digest([request.seed, request.sample, request.format, turns])[:8], 16) >> 1


def effective(sampling: Sampling) -> Sampling:
    """The same sampling in a standard form: 1.0 for 1, and nothing that greedy ignores."""
    penalty = float(sampling.repetition_penalty)
    if sampling.greedy:
        return Sampling(repetition_penalty=penalty)
    return Sampling(
        float(sampling.temperature),
        float(sampling.top_p),
        sampling.top_k,
        float(sampling.min_p),
        penalty,
    )


def request_key(request: Request) -> str:
    """The cache key of a request. Settings that cannot affect the response do not change it."""
    if request.sampling.greedy:
        request = replace(request, seed=0, sample=0)
    effort = (request.reasoning_effort or "none") if request.format == "chat" else None
    request = replace(request, sampling=effective(request.sampling), reasoning_effort=effort)
    return digest(request.as_data())


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's content, without reading a large file twice."""
    if named := _hub_digest(path):
        return named
    path = path.resolve()
    stamp = _stamp(path)
    if stamp is None:
        return _read_digest(path)
    note = user_cache_path("emdash-guard") / "digests" / stamp
    with suppress(OSError, ValueError):
        if _SHA256.fullmatch(remembered := note.read_text("ascii")):
            return remembered
    found = _read_digest(path)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(found, "ascii")
    return found


def _hub_digest(path: Path) -> str | None:
    """The hub's cache links a large file to `blobs/SHA256` in its repository's folder.

    That may be a link too, into a store whose names are hashes of another kind.
    """
    path.stat()  # a broken or circular link is an error
    while not (path.parent.name == "blobs" and _SHA256.fullmatch(path.name)):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return path.name


def _stamp(path: Path) -> str | None:
    """A name that changes with every write to the file, or None if there is no reliable one.

    The inode's change time is what counts: unlike the modification time, `cp -p` and `touch`
    cannot set it back. Windows has none.
    """
    stat = path.stat()
    settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NS
    if os.name != "posix" or stat.st_size < _WORTH_REMEMBERING or not settled:
        return None
    return digest([str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])


def _read_digest(path: Path) -> str:
    found, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            found.update(block)
            if len(block) == _BLOCK:
                progress.update(f"Hashing {path.name}: {progress.sizes(file.tell(), size)}")
    return found.hexdigest()
