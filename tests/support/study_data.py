"""Real model outputs that are kept beside the checkout, not in it."""

from pathlib import Path

import pytest


def study_file(name):
    path = Path(__file__).resolve().parents[3] / "shared" / "data" / name
    if not path.is_file():
        pytest.skip(f"{name} is not beside the checkout")
    return path
