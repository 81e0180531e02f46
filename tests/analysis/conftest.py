import json

import pytest
from typer.testing import CliRunner

from emdash_guard.cli.app import app


@pytest.fixture
def save(tmp_path):
    def save(name, rows):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return path

    return save


@pytest.fixture
def printed():
    def printed(*arguments, columns=80):
        arguments, env = list(map(str, arguments)), {"COLUMNS": str(columns)}
        result = CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return printed


@pytest.fixture
def data(printed):
    def refuse(constant):
        pytest.fail(f"{constant} is not JSON")

    return lambda *arguments: json.loads(printed(*arguments, "--json"), parse_constant=refuse)
