"""Time and peak memory of `emdash-guard audit` on N and on 10 N responses, two to a pair.

python -m benchmarks.audit_scaling [--responses 100000] [--formats jsonl parquet]
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

from benchmarks.score_scaling import rows
from benchmarks.whole_command import Measured, measure


def write(path: Path, responses: int) -> None:
    def turns(row: dict[str, str]) -> list[dict[str, str]]:
        said = {"user": row["prompt"], "assistant": row["response"]}
        return [{"role": role, "content": text} for role, text in said.items()]

    answers = rows(responses)
    pairs = ({"chosen": turns(first), "rejected": turns(next(answers))} for first in answers)
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(pairs)), path)
    else:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(f"{json.dumps(pair)}\n" for pair in pairs)


def audit(path: Path, responses: int) -> Measured:
    # In another process, which keeps this one small.
    writer = multiprocessing.Process(target=write, args=(path, responses))
    writer.start()
    writer.join()
    measured = measure("audit", path)
    if 2 * measured.printed["groups"][0]["records"] != responses:
        sys.exit(f"{path.name}: some pairs were not read")
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", type=int, default=100_000)
    parser.add_argument("--formats", nargs="+", default=["jsonl", "parquet"])
    arguments = parser.parse_args()
    for suffix in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            sizes = (arguments.responses // 10, arguments.responses)
            small, large = (audit(Path(folder, f"pairs.{suffix}"), size) for size in sizes)
        print(f"{suffix}: {arguments.responses:,} responses in {large.against(small)}", flush=True)


if __name__ == "__main__":
    main()
