"""Real model outputs: those in the checkout, and other studies' that are kept beside it."""

import json
from pathlib import Path

import pytest

RECORDED = Path(__file__).resolve().parents[2] / "benchmarks" / "recorded"


def recorded_rows(name):
    return [json.loads(line) for line in (RECORDED / name).read_bytes().splitlines()]


def study_file(name):
    path = Path(__file__).resolve().parents[3] / "shared" / "data" / name
    if not path.is_file():
        pytest.skip(f"{name} is not beside the checkout")
    return path
