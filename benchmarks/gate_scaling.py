"""Time and peak memory of gating a log of N and of 10 N replies, each of about 1 KB.

python -m benchmarks.gate_scaling [--replies 250000]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.score_scaling import rows
from benchmarks.whole_command import Measured, measure_program

MOST_MEGABYTES = 500


def gate(folder: Path, count: int) -> Measured:
    log, suite, run = folder / "log.jsonl", folder / "log.suite.yaml", folder / "run"
    with log.open("w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(row | {'model': 'one'})}\n" for row in rows(count))
    suite.write_text("tests: [{name: replies, rate: {marker: em_dash, max: 0.5}}]")
    measured = measure_program("pytest", suite, f"--model={log}", f"--emdash-out={run}")
    [result] = json.loads((run / "run.json").read_bytes())["results"].values()
    [group] = result["groups"]
    with (run / "responses.jsonl").open("rb") as saved:
        if not count == sum(1 for _ in saved) <= group["answers"] + group["unanswered"]:
            sys.exit("Some replies were not judged, or not saved.")
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replies", type=int, default=250_000)
    replies = parser.parse_args().replies
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        small, large = gate(Path(first), replies // 10), gate(Path(second), replies)
    print(f"{replies:,} replies in {large.against(small)}")
    if large.megabytes > MOST_MEGABYTES:
        sys.exit(f"That is over {MOST_MEGABYTES} MB.")


if __name__ == "__main__":
    main()
