import json

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from emdash_guard import shipped
from emdash_guard.cli.app import app


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *args: CliRunner().invoke(app, args)


def test_init_writes_suites_that_check_accepts_and_keeps_edits(run, tmp_path):
    run("init")
    checked = run("check", "suites")
    assert (checked.exit_code, checked.output.count(": ok")) == (0, 7)
    edited = tmp_path / "suites/rates.suite.yaml"
    edited.write_text("mine")
    assert "kept" in run("init").output
    assert edited.read_text() == "mine"


def test_check_reports_every_bad_file(run, tmp_path):
    (tmp_path / "a.suite.yaml").write_text("prompts: [Hi]\ntests:\n- {name: a, rate: {mx: 1}}")
    (tmp_path / "b.yml").write_text("prompts: [Hi]\ntests:\n- {name: a, rate: {max: 1}}")
    checked = run("check", ".")
    assert checked.exit_code == 1
    assert "a.suite.yaml:3: " in checked.output
    assert "Rename it to b.suite.yaml" in checked.output


def test_check_of_a_folder_without_suites_fails(run):
    assert "holds no *.suite.yaml" in str(run("check", ".").exception)


def test_the_schema_accepts_the_shipped_suites_and_rejects_a_typo(run):
    validator = jsonschema.Draft202012Validator(json.loads(run("schema").output))
    for path in shipped.SUITES.glob("*.suite.yaml"):
        validator.validate(yaml.safe_load(path.read_bytes()))
    assert validator.is_valid({"prompts": ["Hi"], "tests": [{"name": "a", "share": {"max": "5%"}}]})
    assert not validator.is_valid({"tests": [{"name": "a", "rate": {"mx": 1}}]})
