"""What the shipped suites spend, against asking every prompt twice before the first look.

Run from the repository root: python -m benchmarks.early_stopping
"""

import shutil
import tempfile
from pathlib import Path

from benchmarks.gate_runs import gate, scripted
from emdash_guard import shipped
from tests.support.loopback import LoopbackServer

EM_DASHES_PER_1000 = {"none": 0, "a trace": 0.05, "a habit": 6}


def run(url, *options, twice=False):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(shipped.SUITES, Path(folder, "suites"))
        for suite in Path(folder, "suites").glob("*.yaml") if twice else ():
            suite.write_text(suite.read_text().replace("0.9, max_", "0.9, samples: 2, max_"))
        return gate(Path(folder), "--model=scripted", f"--emdash-endpoint={url}", *options)


def main():
    for name, dashes in EM_DASHES_PER_1000.items():
        with LoopbackServer(scripted(dashes)) as server:
            runs = [run(server.url), run(server.url, twice=True)]
        shipped_run, twice = (
            {k: r["passed"] for k, r in r.record["results"].items()} for r in runs
        )
        early, late = (len(each.rows) for each in runs)
        differing = sum(shipped_run[key] != twice[key] for key in twice)
        print(f"{name}: {early:,} requests, not {late:,}; {differing} verdicts differ", flush=True)


if __name__ == "__main__":
    main()
