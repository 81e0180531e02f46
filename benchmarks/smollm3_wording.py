"""One circuit for three of SmolLM3-3B's habits: its openers, its bold, and "not X, but Y".

    python -m benchmarks.smollm3_wording OUT

The shipped prompts seldom bring these out in a short answer, so it writes its own.
"""

import subprocess
import sys
from pathlib import Path

import yaml

FRAMES = {
    "opener": [
        "Can I ask you something about {}?",
        "I'd love your help with {}. Is that okay?",
        "Would you mind if we talked about {} for a bit?",
    ],
    "bold": [
        "List three benefits of {}.",
        "Name the four main skills in {}.",
        "Give me a title and a tagline for a book on {}.",
    ],
    "not_x_but_y": [
        "Write an aphorism that overturns the usual view of {}.",
        "Write the first line of an inspiring post about {}.",
        "My friend says {} is all about talent. Give me a one-line comeback.",
        "Write a one-line motto for people who see {} as a chore.",
        "Is {} just a hobby? Answer in one stirring line.",
        "Write one line for a poster, on the true point of {}.",
    ],
}
TOPICS = """
    gardening running cooking teaching chess painting hiking writing sailing knitting dancing
    photography parenting boxing pottery singing budgeting cycling baking woodworking meditation
    coding fishing acting climbing reading volunteering travel swimming mentoring
"""
SETTINGS = "--max-tokens 28 --samples 1 --target 85% --budget 1% --minutes 70"


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    prompts = [
        {"category": marker, "prompt": frame.format(topic)}
        for marker, frames in FRAMES.items()
        for frame in frames
        for topic in TOPICS.split()
    ]
    (out / "prompts.yaml").write_text(yaml.safe_dump(prompts), "utf-8")
    command = [Path(sys.executable).with_name("emdash-guard"), "mine", *SETTINGS.split()]
    command += ["--model=HuggingFaceTB/SmolLM3-3B", *(f"--marker={name}" for name in FRAMES)]
    command += ["--prompts", out / "prompts.yaml", "--out", out / "circuit.yaml"]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
