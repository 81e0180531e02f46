"""Time and peak memory of `emdash-guard score` on N and on 10 N responses, in each file format.

python -m benchmarks.score_scaling [--responses 100000] [--formats jsonl json csv]
"""

import argparse
import csv
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.whole_command import Measured, measure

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


def score(path: Path, count: int) -> Measured:
    write(path, count)
    measured = measure("score", path, "--by=model")
    if sum(group["responses"] for group in measured.printed["groups"]) != count:
        sys.exit(f"{path.name}: some responses were not counted")
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", type=int, default=100_000)
    parser.add_argument("--formats", nargs="+", default=["jsonl", "json", "csv"])
    arguments = parser.parse_args()
    sizes = (arguments.responses // 10, arguments.responses)
    for suffix in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            small, large = (score(Path(folder, f"responses.{suffix}"), size) for size in sizes)
        print(f"{suffix}: {arguments.responses:,} responses in {large.against(small)}", flush=True)


if __name__ == "__main__":
    main()
