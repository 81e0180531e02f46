"""What the tool costs when it generates nothing: `--help`, an unrelated pytest run, a cached run.

Run from the repository root: python -m benchmarks.start_up
"""

import shutil
import sqlite3
import statistics
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmarks.gate_runs import gate, scripted, timed
from emdash_guard import shipped
from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.cache import ResponseCache
from emdash_guard.backends.select import open_backend
from emdash_guard.markers.built_in import EXPECTED_MARKERS
from tests.support.loopback import LoopbackServer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 15


def medians(folder, *commands):
    """The commands take turns, so that a busy spell falls on all of them."""
    rounds = [[timed(command, cwd=folder)[0] for command in commands] for _ in range(ROUNDS)]
    return map(statistics.median, zip(*rounds, strict=True))


def fill_cache(folder):
    """With scripted answers under the real model's name, which would take hours on a CPU."""
    with LoopbackServer(scripted(0.05)) as server:
        gate(folder, "suites", "--model=scripted", f"--emdash-endpoint={server.url}")
    scope = open_backend(BackendSettings(MODEL)).cache_scope()
    with closing(ResponseCache(folder / "cache")) as cache:
        with closing(sqlite3.connect(cache.path)) as stored:
            shelves, keys = zip(
                *stored.execute("SELECT shelf, request FROM responses"), strict=True
            )
        for key, response in cache.get(shelves[0], keys).items():
            cache.put(scope, key, replace(response, expected=dict.fromkeys(EXPECTED_MARKERS, 0.01)))


def main(folder):
    (seconds,) = medians(folder, [Path(sys.executable).with_name("emdash-guard"), "--help"])
    print(f"--help: {seconds:.2f} s")

    (folder / "test_other.py").write_text("def test_other(): pass", "utf-8")
    pytest = [sys.executable, "-m", "pytest"]
    loaded, without = medians(folder, pytest, [*pytest, "-p", "no:emdash"])
    print(f"unrelated pytest run: {1000 * (loaded - without):+.0f} ms on {1000 * without:.0f} ms")

    shutil.copytree(shipped.SUITES, folder / "suites")
    fill_cache(folder)
    run = gate(folder, "suites", f"--model={MODEL}")
    generated, reused = run.record["generated"], run.record["reused"]
    print(f"cached run: {run.seconds:.1f} s, {reused:,} responses reused, {generated} generated")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
