"""The shipped rate tests on part of their prompts, with reasoning as served, off, and uncut.

python -m benchmarks.reasoning_modes HuggingFaceTB/SmolLM3-3B OUT [PYTEST OPTION...]
"""

import random
import subprocess
import sys
from pathlib import Path

import yaml

from emdash_guard.shipped import SUITES

PROMPTS_PER_SET = 20
UNCUT_PER_SET = 4
UNCUT_TOKENS = 2048


def write_suites(folder: Path) -> None:
    """The bounds and budgets are the shipped ones. Only the prompts and samples are fewer."""
    suite = yaml.safe_load((SUITES / "rates.suite.yaml").read_text("utf-8"))
    suite["decoding"] = {"sampled": suite["decoding"]["sampled"] | {"samples": 1, "max_samples": 1}}
    (folder / "prompts").mkdir(parents=True, exist_ok=True)
    dozen = []
    for name in dict.fromkeys(test["prompts"] for test in suite["tests"]):
        prompts = yaml.safe_load((SUITES / name).read_text("utf-8"))
        part = random.Random(0).sample(prompts, PROMPTS_PER_SET)
        (folder / name).write_text(yaml.safe_dump(part), "utf-8")
        dozen += part[:UNCUT_PER_SET]
    rate = {"rate": {"marker": "em_dash", "max": 0.35}, "prompts": dozen}
    tests = [{"name": "cut", **rate}, {"name": "uncut", **rate, "reasoning_tokens": UNCUT_TOKENS}]
    share = next(test for test in suite["tests"] if test["name"] == "conversational share")
    served = [share | {"name": "as served", "reasoning_tokens": UNCUT_TOKENS}]
    for name, changes in {
        "1-default": {},
        "2-off": {"reasoning_effort": "none"},
        "3-uncut": {"tests": tests},
        "4-uncut-conversational": {"tests": served},
    }.items():
        (folder / f"{name}.suite.yaml").write_text(yaml.safe_dump(suite | changes), "utf-8")


def main(model: str, out: str, *more: str) -> None:
    write_suites(Path(out, "suites"))
    # One run for each, so that the long reasoning shares no batch, and no memory, with the rest.
    for suite in sorted(Path(out, "suites").glob("*.suite.yaml")):
        folder = Path(out, suite.name.removesuffix(".suite.yaml"))
        options = ["-q", "--tb=no", f"--model={model}", f"--emdash-out={folder}", *more]
        subprocess.run([sys.executable, "-m", "pytest", suite, *options], check=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
