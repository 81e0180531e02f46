"""Time and peak memory of `emdash-guard audit` on N and on 10 N responses, two to a pair.

python benchmarks/audit_scaling.py [--responses 100000] [--formats jsonl parquet]
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from score_scaling import rows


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


def measure(path: Path, responses: int) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes of one whole run."""
    # A child's peak memory starts from its parent's, so the file is written in another process.
    writer = multiprocessing.Process(target=write, args=(path, responses))
    writer.start()
    writer.join()
    command = [Path(sys.executable).with_name("emdash-guard"), "audit", path, "--json"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        [group] = json.load(process.stdout)["groups"]
        usage = os.wait4(process.pid, 0)[2]
    if 2 * group["records"] != responses:
        sys.exit(f"{path.name}: some pairs were not read")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", type=int, default=100_000)
    parser.add_argument("--formats", nargs="+", default=["jsonl", "parquet"])
    arguments = parser.parse_args()
    for suffix in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            sizes = (arguments.responses // 10, arguments.responses)
            small, large = (measure(Path(folder, f"pairs.{suffix}"), size) for size in sizes)
        print(
            f"{suffix}: {arguments.responses:,} responses in {large[0]:.0f} s "
            f"({large[1]:.0f} s of CPU) and {large[2]:.0f} MB. Against a tenth of them: "
            f"{large[1] / small[1]:.1f} times the CPU, {large[2] / small[2]:.2f} the memory",
            flush=True,
        )


if __name__ == "__main__":
    main()
