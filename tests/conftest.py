import pytest

# Inputs of the tests beside them, which the plugin would collect as a gate.
collect_ignore_glob = ["*.suite.yaml"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", params=["llama", "gpt_oss"])
def habit_model(request, tmp_path_factory):
    from tests.support.habit_models import train_habit_model

    return train_habit_model(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="session")
def habit_circuit(habit_model):
    """The file that `mine` writes for that model."""
    from typer.testing import CliRunner

    from emdash_guard.cli.app import app
    from tests.support.habit_models import use_toy_verdict

    out = habit_model.folder.parent / "circuit.yaml"
    arguments = ["mine", *habit_model.options, f"--out={out}", "--budget=10%"]
    if "gpt_oss" in str(habit_model.folder):
        # So small a model's turns are fragile, and a fitted circuit can be refused for that.
        arguments += ["--ranking=push", "--size=10"]
    with pytest.MonkeyPatch.context() as patch:
        use_toy_verdict(patch)
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    return out


@pytest.fixture
def toy_checks(monkeypatch):
    """It shares the test's `monkeypatch`, so that patches of the same name are undone in order."""
    from tests.support.habit_models import use_toy_verdict

    use_toy_verdict(monkeypatch)
