import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import EmdashError
from emdash_guard.model.checkpoint import find_checkpoint, locate
from emdash_guard.steering.steering import Steering

URL = "http://127.0.0.1:1/v1"


@pytest.fixture(autouse=True)
def in_a_folder_with_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("rows.jsonl", "model.gguf", "phi-4/config.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (BackendSettings("gpt-oss-20b"), "transformers"),
        (BackendSettings("rows.jsonl"), "recorded"),
        (BackendSettings("any:name", endpoint=URL), "endpoint"),
        (BackendSettings("./phi-4", backend="Transformers"), "transformers"),
    ],
)
def test_the_backend_follows_from_the_settings(settings, name):
    assert open_backend(settings).describe()["backend"] == name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (BackendSettings(" "), "No model"),
        (BackendSettings("gpt-oss-20"), "Did you mean 'gpt-oss-20b'"),
        (BackendSettings("runs/rows.jsonl"), "no file of recorded responses"),
        (BackendSettings("./absent"), "Unknown model"),
        (BackendSettings("model.gguf"), "file of weights"),
        (BackendSettings("phi-4"), "both a folder here and short for"),
        (BackendSettings("demo", backend="transformer"), "Did you mean 'transformers'"),
        (BackendSettings("demo", backend="transformers", endpoint=URL), "'endpoint' is for"),
        (BackendSettings("demo", backend="endpoint"), "must be a URL"),
        (BackendSettings("demo", backend="recorded"), "needs a file"),
        (BackendSettings("rows.jsonl", backend="transformers"), "is a file"),
        (BackendSettings("demo", reuse_endpoint=True), "'reuse_endpoint' is for"),
        (BackendSettings("m", endpoint=URL, dtype="float16"), "'dtype' is for"),
        (BackendSettings("m", endpoint=URL, concurrency=0), "above 0"),
        (BackendSettings("m", endpoint=URL, api_key_env="NOT_SET_ANYWHERE"), "is not set"),
        (BackendSettings("demo", device="gpu"), "Unknown device"),
        (BackendSettings("rows.jsonl", steering=Steering(guard="ban")), "guard"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(EmdashError, match=message):
        open_backend(settings)


def test_short_names_take_any_letter_case():
    assert locate("QWEN3-8b") == "Qwen/Qwen3-8B"


def test_the_demo_is_an_adapter_on_its_base():
    checkpoint = find_checkpoint("Demo")
    assert checkpoint.adapter.name == "adapter"
    assert "SmolLM2-135M-Instruct" in str(checkpoint.base)


@pytest.mark.parametrize("endpoint", [None, "http://127.0.0.1:1/v1"])
@pytest.mark.parametrize("setting", ["circuit", "guard"])
def test_steering_from_an_unset_shell_variable_is_refused(setting, endpoint):
    with pytest.raises(EmdashError):
        open_backend(
            BackendSettings("demo", endpoint=endpoint, steering=Steering.parse(**{setting: ""}))
        )
