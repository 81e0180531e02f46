import pytest
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.dial.inspection import load_inspection
from emdash_guard.errors import EmdashError
from emdash_guard.measuring.studied_model import load_studied_model
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.steering.circuit import save_circuit
from tests.support.inspecting import assert_readings_are_the_models, tiny_circuit
from tests.support.tiny_models import save_tiny_model


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)


def test_json_prints_an_inspection_that_opens_again(tmp_path):
    model, printed = save_tiny_model("llama", tmp_path / "model"), tmp_path / "i.json"
    save_circuit(circuit := tiny_circuit(model), tmp_path / "c.yaml")
    (tmp_path / "t.txt").write_text("The rain—and \x9b sun\n", encoding="utf-8")
    options = ["--model", model, "--circuit", tmp_path / "c.yaml", "--prompt", "Hi", "--json"]
    for more in (["--max-tokens", 5], [tmp_path / "t.txt"]):
        printed.write_text(inspect(*options, *more).stdout, encoding="ascii")
        passage = load_inspection(printed).passage
        assert_readings_are_the_models(
            load_studied_model(find_checkpoint(str(model))), circuit, passage
        )
    assert passage.text == "The rain—and \x9b sun"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a model"),
        (["--model", "demo"], "needs a terminal"),
        (["--model", "demo", "--json"], "needs a --prompt"),
        (["--model", "demo", "--prompt", " "], "prompt is empty"),
        (["--model", "dmeo"], "Did you mean 'demo'"),
        (["--model", "demo", "--circuit", "missing.yaml"], "no such file"),
        (["--endpoint", "http://127.0.0.1:1/v1", "--device", "cpu"], "for a --model"),
        (["missing.json"], "no such file"),
        ([__file__], "not a saved inspection"),
    ],
)
def test_bad_arguments_give_a_message(arguments, message):
    with pytest.raises(EmdashError, match=message):
        inspect(*arguments)
