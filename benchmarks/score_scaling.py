"""Time and peak memory of `emdash-guard score` on N and on 10 N responses, in each file format.

python benchmarks/score_scaling.py [--responses 100000] [--formats jsonl json csv]
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

SENTENCES = [
    "The harbour was quiet that morning, and the boats lay still on the grey water. ",
    "Nobody had expected the vote to pass, least of all the people who proposed it. ",
    "Most of the cost comes from the first step, which is also the hardest to test. ",
    "She read the letter twice—slowly—and put it back in the drawer. ",
    "There is one catch: the figures for 1990–1995 are missing; nobody knows why. ",
    "\n\n## What to do next\n\n- **Check** the well-known cases first.\n- Run `make all`.\n\n",
    "The notes are at https://example.org/notes – read them before you start. ",
    "\n\n```python\nfor row in rows:\n    print(row)\n```\n\n",
]
WEIGHTS = [6, 6, 6, 2, 2, 1, 0.5, 0.5]


def rows(count: int) -> Iterator[dict[str, str]]:
    chance = random.Random(0)
    for number in range(count):
        text = "".join(chance.choices(SENTENCES, WEIGHTS, k=13))
        yield {"model": f"model-{number % 4}", "prompt": f"Prompt {number}", "response": text}


def write(path: Path, count: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["model", "prompt", "response"])
            writer.writeheader()
            writer.writerows(rows(count))
        elif path.suffix == ".jsonl":
            file.writelines(f"{json.dumps(row)}\n" for row in rows(count))
        else:
            file.write('{"results": [')
            file.writelines(f"{',' * bool(n)}{json.dumps(r)}" for n, r in enumerate(rows(count)))
            file.write("]}")


def measure(path: Path, count: int) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes of one whole run."""
    command = [
        Path(sys.executable).with_name("emdash-guard"),
        "score",
        path,
        "--by=model",
        "--json",
    ]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        groups = json.load(process.stdout)["groups"]
        usage = os.wait4(process.pid, 0)[2]
    if sum(group["responses"] for group in groups) != count:
        sys.exit(f"{path.name}: some responses were not counted")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", type=int, default=100_000)
    parser.add_argument("--formats", nargs="+", default=["jsonl", "json", "csv"])
    arguments = parser.parse_args()
    print("format  responses  wall s   CPU s  peak MB")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in arguments.formats:
            path, results = Path(folder, f"responses.{suffix}"), []
            for count in (arguments.responses // 10, arguments.responses):
                write(path, count)
                wall, cpu, megabytes = measure(path, count)
                results.append((cpu, megabytes))
                print(f"{suffix:6} {count:10,} {wall:7.1f} {cpu:7.1f} {megabytes:8.0f}", flush=True)
            cpu, memory = (large / small for small, large in zip(*results, strict=True))
            print(
                f"{suffix:6} 10 times the input: {cpu:.1f} times the CPU, {memory:.2f} the memory"
            )


if __name__ == "__main__":
    main()
