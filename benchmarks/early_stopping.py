"""The tokens that the shipped suites spend, against a run that draws every sample.

Run from the repository root: python -m benchmarks.early_stopping
"""

import shutil
import tempfile
from pathlib import Path

from benchmarks.gate_runs import gate, scripted
from emdash_guard import shipped
from tests.support.loopback import LoopbackServer

EM_DASHES_PER_1000 = {"clearly good": 0.05, "clearly bad": 6}


def main():
    for name, dashes in EM_DASHES_PER_1000.items():
        with tempfile.TemporaryDirectory() as folder, LoopbackServer(scripted(dashes)) as server:
            shutil.copytree(shipped.SUITES, Path(folder, "suites"))
            asked = ["--model=scripted", f"--emdash-endpoint={server.url}"]
            runs = [gate(Path(folder), *asked, *more) for more in ([], ["--emdash-all-samples"])]
        early, fixed = (sum(row["tokens"] for row in run.rows) for run in runs)
        verdicts = [{k: r["passed"] for k, r in run.record["results"].items()} for run in runs]
        print(
            f"{name}: {early / fixed:.1%} of the tokens, {len(runs[0].rows):,} of "
            f"{len(runs[1].rows):,} responses; same verdicts: {verdicts[0] == verdicts[1]}"
        )


if __name__ == "__main__":
    main()
