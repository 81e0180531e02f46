from pathlib import Path

import pytest

from emdash_guard.dial.inspection import InspectOptions, load_inspection
from emdash_guard.model.request import Sampling
from tests.support.inspecting import tiny_circuit
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = save_tiny_model("llama", tmp_path_factory.mktemp("tiny"))
    return InspectOptions(
        str(folder), tiny_circuit(folder), sampling=Sampling(1.0, 0.95), max_tokens=20
    )


@pytest.fixture
def saved():
    """The demo model's response, before and after its circuit was muted."""
    return load_inspection(Path(__file__).with_name("demo-inspection.json"))
