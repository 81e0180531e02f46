"""The most memory that loading a model takes, beside plain `from_pretrained`. Linux only.

    python -m benchmarks.loading_memory [MODEL] [--dtype float32] [--ours-only]

Each side loads on the CPU in a process of its own, then reads every weight.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

SIDES = ("emdash-guard", "from_pretrained")


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024


def measure(side: str, name: str, dtype: str) -> dict[str, float]:
    import torch
    from transformers import AutoModelForCausalLM

    from emdash_guard.model.checkpoint import find_checkpoint
    from emdash_guard.model.loading import load_model

    checkpoint, before, started = find_checkpoint(name), resident("VmRSS"), time.process_time()
    if side == "emdash-guard":
        model = load_model(checkpoint, device="cpu", dtype=dtype).model
    else:
        model = AutoModelForCausalLM.from_pretrained(checkpoint.base, dtype=getattr(torch, dtype))
    seconds = time.process_time() - started
    for parameter in model.parameters():
        parameter.detach().max()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return {"weights": weights, "before": before, "peak": resident("VmHWM"), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--ours-only", action="store_true", help="the other side needs more memory")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.side:
        print(json.dumps(measure(given.side, given.model, given.dtype)))
        return
    print(
        "| | weights | peak | peak / weights | less the imports | CPU time |\n" + "|---" * 6 + "|"
    )
    for side in SIDES[: 1 if given.ours_only else 2]:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--side={side}"]
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        weights, peak = found["weights"], found["peak"]
        print(
            f"| {side} | {weights / 1e9:.2f} GB | {peak / 1e9:.2f} GB | {peak / weights:.2f} "
            f"| {(peak - found['before']) / weights:.2f} | {found['seconds']:.1f} s |"
        )


if __name__ == "__main__":
    main()
