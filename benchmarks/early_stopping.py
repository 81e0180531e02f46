"""The requests that the shipped suites send, on a scripted model.

Run from the repository root: python -m benchmarks.early_stopping
"""

import shutil
import tempfile
from pathlib import Path

from benchmarks.gate_runs import gate, scripted
from emdash_guard import shipped
from tests.support.loopback import LoopbackServer

EM_DASHES_PER_1000 = {"none": 0, "a trace": 0.05, "a habit": 6}


def run(url, *options):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(shipped.SUITES, Path(folder, "suites"))
        return gate(Path(folder), "--model=scripted", f"--emdash-endpoint={url}", *options)


def main():
    for name, dashes in EM_DASHES_PER_1000.items():
        with LoopbackServer(scripted(dashes)) as server:
            # Under a cap that the tests could exceed, no request goes to making a baseline.
            runs = [run(server.url), run(server.url, "--emdash-max-requests=20000")]
        plain, capped = (
            {k: r["passed"] for k, r in each.record["results"].items()} for each in runs
        )
        differing = sum(plain[key] != capped[key] for key in plain)
        sent, fewest = (len(each.rows) for each in runs)
        print(
            f"{name}: {sent:,} requests, or {fewest:,} for the verdicts alone; {differing} differ"
        )


if __name__ == "__main__":
    main()
