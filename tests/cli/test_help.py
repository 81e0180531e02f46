import re

import pytest
import typer
from typer.testing import CliRunner

from emdash_guard import __version__
from emdash_guard.cli.app import app

COMMANDS = typer.main.get_command(app).commands


def printed(*arguments):
    result = CliRunner().invoke(app, arguments, env={"COLUMNS": "200", "NO_COLOR": "1"})
    assert result.exit_code == 0
    return result.output


def test_version():
    assert printed("--version") == f"emdash-guard {__version__}\n"


def test_help_opens_with_the_loop_as_commands_that_parse():
    introduction = printed("--help").partition("Options")[0]
    steps = re.findall(r"(?m)^ *(?:\d\. (\w+)|or|and) +(?:emdash-guard )?(.*)", introduction)
    assert [(step, line.split()[0]) for step, line in steps] == [
        ("Diagnose", "discover"),
        ("Gate", "pytest"),
        ("Fix", "fix"),
        ("Prove", "pytest"),
        ("", "evaluate"),
        ("Ship", "export"),
        ("", "serve"),
    ]
    for name, *arguments in (line.split() for _, line in steps if "pytest" not in line):
        with COMMANDS[name].make_context(name, arguments) as context:
            assert not context.args


def test_help_lists_the_research_commands_last_and_apart():
    loop, _, research = printed("--help").partition("Research:")
    in_loop, apart = (re.findall(r"^│ ([a-z]+) ", part, re.MULTILINE) for part in (loop, research))
    assert apart == ["induce", "probe", "patch", "entropy"]
    assert in_loop[0] == "discover"
    assert sorted(in_loop + apart) == sorted(COMMANDS)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_a_flag_that_takes_no_value_shows_none(command):
    text = printed(*command.split(), "--help")
    assert re.search(r"--help +Show this message", text)
    assert "bool" not in text.casefold()


def test_an_option_that_takes_a_value_shows_it():
    text = printed("score", "--help")
    assert re.search(r"--by +FIELD +Group", text)
    assert re.search(r"--json +Print", text)
