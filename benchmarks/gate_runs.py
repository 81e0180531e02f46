"""Whole pytest runs, timed from outside, and a scripted model for them to ask."""

import json
import random
import subprocess
import sys
import time
from dataclasses import dataclass

import yaml

from tests.support.loopback import completion

SENTENCES = [
    "The harbour was quiet that morning, and the boats lay still on the grey water.",
    "Nobody had expected the vote to pass, least of all the people who proposed it.",
    "Most of the cost comes from the first step, which is also the hardest to test.",
    "She read the letter twice, slowly, and put it back in the drawer.",
    "A well-known remedy is to wait, though few have the patience for it.",
]


@dataclass(frozen=True)
class GateRun:
    seconds: float
    record: dict
    rows: list[dict]


def timed(command, **options):
    """The seconds that a command takes, and what it prints."""
    started = time.perf_counter()
    finished = subprocess.run(command, capture_output=True, text=True, **options)
    seconds = time.perf_counter() - started
    if finished.returncode not in (0, 1) or not finished.stdout:
        sys.exit(finished.stdout + finished.stderr)
    return seconds, finished.stdout


def gate(folder, *arguments):
    """Run pytest in `folder`, which also holds its cache."""
    command = [sys.executable, "-m", "pytest", "--emdash-out=run", "--emdash-cache=cache"]
    seconds, output = timed([*command, *arguments], cwd=folder)
    record = json.loads((folder / "run" / "run.json").read_bytes())
    if record["errors"]:
        sys.exit(output)
    lines = (folder / "run" / "responses.jsonl").read_bytes().splitlines()
    return GateRun(seconds, record, [json.loads(line) for line in lines])


def write_suite(folder, prompts, decoding, max_tokens=256):
    test = {"name": "rate", "rate": {"marker": "em_dash", "max": 0.5}}
    suite = {"prompts": prompts, "max_tokens": max_tokens, "decoding": {"only": decoding}}
    (folder / "one.suite.yaml").write_text(yaml.safe_dump(suite | {"tests": [test]}), "utf-8")


def scripted(dashes):
    """Answers of 300 to 1,000 characters, with this many em dashes per 1,000 whatever is asked."""

    def reply(body):
        chance = random.Random(json.dumps(body, sort_keys=True))
        sentences = [
            sentence.replace(", ", "—", chance.random() < dashes * len(sentence) / 1000)
            for sentence in chance.choices(SENTENCES, k=chance.randint(4, 13))
        ]
        return completion(body, " ".join(sentences))

    return reply
