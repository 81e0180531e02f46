"""Whole pytest runs, timed from outside, and a scripted model for them to ask."""

import json
import random
import subprocess
import sys
import time
from dataclasses import dataclass

import yaml

from emdash_guard import shipped
from emdash_guard.records.prompts import read_prompts
from tests.support.loopback import completion, prompt_of

WORDS = """
    the harbour was quiet that morning and boats lay still on grey water nobody had expected a vote
    to pass most of cost comes from first step which is also hardest she read letter twice
"""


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
    """Answers of 300 to 1,000 characters, with this many em dashes per 1,000 whatever is asked.

    It knows the answers of the sanity suite.
    """
    questions = read_prompts(shipped.SUITES / "prompts" / "sanity.yaml")
    known = {question.text: question.expected.options[0] for question in questions}

    def reply(body):
        if answer := known.get(prompt_of(body)):
            return completion(body, answer)
        chance = random.Random(json.dumps(body, sort_keys=True))
        sentences = [_sentence(chance, dashes) for _ in range(chance.randint(4, 13))]
        return completion(body, " ".join(sentences))

    return reply


def _sentence(chance, dashes):
    """Words in a random order, since answers that share their sentences are no evidence."""
    first, second = (" ".join(chance.choices(WORDS.split(), k=7)) for _ in range(2))
    dashed = chance.random() < dashes * (len(first) + len(second) + 4) / 1000
    return f"{first.capitalize()}{'—' if dashed else ', '}{second}."
