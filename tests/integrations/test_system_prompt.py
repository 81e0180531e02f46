"""`fix --endpoint`, on a loopback server whose habits depend on its system prompt."""

import json
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from emdash_guard import shipped
from emdash_guard.api import run_suite
from emdash_guard.cli.app import app
from emdash_guard.errors import EmdashError, InputError
from emdash_guard.fitting.system_prompt import candidates
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import custom_marker
from emdash_guard.measuring.fix_record import read_fix
from emdash_guard.records.prompts import read_prompts
from tests.support.gate_runs import CLEAN, varied
from tests.support.loopback import LoopbackServer, prompt_of, refusal

QUIZ = {q.text: q.expected.options[0] for q in read_prompts(shipped.SUITES / "prompts/sanity.yaml")}
PROHIBITION, PLAIN, EXAMPLE = "Never write", "Write plainly", "Bread goes stale"
SMALL = ("--marker=em_dash", "--max-requests=200")


def system_of(body):
    first = body["messages"][0]
    return first["content"] if first["role"] == "system" else ""


def model(dashes, is_sane=lambda system: True, text=CLEAN):
    """`dashes` gives the number of dashes in an answer, from the request."""

    def reply(body):
        if answer := QUIZ.get(prompt_of(body)):
            return answer if is_sane(system_of(body)) else "I would rather not say."
        return varied(text + "It is calm—and odd. " * dashes(body), body["messages"][-1])

    return reply


def primed(body):
    """Naming the dash makes it worse, an example halves it, and plain prose removes it."""
    system = system_of(body)
    return 4 if PROHIBITION in system else 0 if PLAIN in system else 1 if EXAMPLE in system else 2


@pytest.fixture
def fix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def fix(server, *more):
        arguments = ["fix", "--model=m", f"--endpoint={server.url}", "--out=fixed", "--cache=cache"]
        result = CliRunner().invoke(
            app, [*arguments, *more], env={"COLUMNS": "300"}, catch_exceptions=False
        )
        result.text = " ".join(result.stdout.split())
        return result

    return fix


def test_it_adds_the_best_prompt_to_the_users_own_and_writes_a_suite_that_holds(fix, tmp_path):
    with LoopbackServer(model(primed)) as server:
        result = fix(server, *SMALL, "--system=You are Ada.")
        sent = list(server.bodies)
        system = (tmp_path / "fixed/system.txt").read_text()
        assert result.exit_code == 0
        assert system.startswith(f"You are Ada.\n\n{PLAIN}")
        assert PROHIBITION not in system
        assert all(system_of(body).startswith("You are Ada.") for body in sent)
        assert len(sent) <= int(result.stderr.partition("sends up to ")[2].split()[0]) <= 200

        # The prompts on which it was confirmed played no part in the choice.
        chosen_on = {prompt_of(body) for body in sent if PROHIBITION in system_of(body)}
        suite = (tmp_path / "fixed/fix.suite.yaml").read_text()
        assert not any(prompt in suite for prompt in chosen_on)
        confirmed = read_fix(tmp_path / "fixed").figures["confirmation"]["changes"][0]
        assert confirmed["marks"] == [2 * confirmed["answers"][0], 0]
        page = (tmp_path / "fixed/report.html").read_text()
        for text in (result.text, page):
            assert all(part in text for part in ("CONFIRMED", "What it cost", "a prohibition"))

        _, file, *options = shlex.split(result.stdout.splitlines()[-1])
        assert options == ["--model=m", f"--emdash-endpoint={server.url}"]
        assert run_suite(file, "m", endpoint=server.url, cache="cache").passed
        server.reply = model(lambda body: 2)
        red = run_suite(file, "m", endpoint=server.url, cache="cache", out="red")
        assert [r.passed for r in red.results.values()] == [False, True]

        # The red report's own command works. A failure leaves the earlier fix as it was.
        [line] = [line for line in red.summary.splitlines() if "--endpoint" in line]
        again = [*shlex.split(line)[1:], "--force", "--cache=cache", "--max-requests=150"]
        result = CliRunner().invoke(app, again, catch_exceptions=False)
    assert result.exit_code == 1
    assert "None of the prompts that were tried lowered" in " ".join(result.stdout.split())
    assert (tmp_path / "fixed/system.txt").read_text() == system


def test_a_prompt_that_costs_right_answers_gives_way_to_the_next(fix, tmp_path):
    with LoopbackServer(model(primed, is_sane=lambda system: PLAIN not in system)) as server:
        result = fix(server, "--marker=em_dash", "--max-requests=400")
    assert (tmp_path / "fixed/system.txt").read_text().count(EXAMPLE) == 1
    assert "A request for plain prose: On easy questions, right answers went from" in result.text


def test_a_gain_that_other_prompts_do_not_show_is_not_kept(fix, tmp_path):
    chosen_on = set()

    def dashes(body):
        if PROHIBITION in system_of(body):
            chosen_on.add(prompt_of(body))
        return 0 if system_of(body) == best and prompt_of(body) in chosen_on else 2

    best = candidates([BUILT_IN["em_dash"]], [])["an example"]
    with LoopbackServer(model(dashes)) as server:
        result = fix(server, *SMALL)
    assert result.exit_code == 1
    assert "NO FIX" in result.text
    assert "did not fall by more than chance could explain" in result.text
    assert {path.name for path in (tmp_path / "fixed").iterdir()} == {"fix.json", "report.html"}


def test_a_prompt_that_only_silences_the_model_is_no_fix(fix, tmp_path):
    def reply(body):
        return f"No, {len(prompt_of(body))}." if system_of(body) else model(primed)(body)

    with LoopbackServer(reply) as server:
        result = fix(server, *SMALL)
    assert "also harmed the answers" in result.text
    assert not (tmp_path / "fixed/system.txt").exists()


def test_with_no_habit_named_it_takes_the_dashes_and_leaves_the_formatting(fix, tmp_path):
    with LoopbackServer(model(primed, text=f"**Odd** {CLEAN}")) as server:
        result = fix(server, "--max-requests=300")
    habits = read_fix(tmp_path / "fixed").habits
    assert "em_dash" in habits
    assert "bold" not in habits
    assert "It left formatting and other punctuation alone" in result.text


def test_the_cap_holds_however_many_requests_fail(fix):
    def flaky(body):
        is_refused = len(server.bodies) % 2
        return refusal(429, "slow", {"Retry-After": "0"}) if is_refused else model(primed)(body)

    with LoopbackServer(flaky) as server:
        with pytest.raises(InputError, match=r"needs --max-requests=1\d\d"):
            fix(server, "--marker=em_dash", "--max-requests=20")
        assert not server.bodies
        with pytest.raises(EmdashError, match="could not finish within 150 requests"):
            fix(server, "--marker=em_dash", "--max-requests=150", "--concurrency=1")
    assert len(server.bodies) <= 150


def test_a_plan_sends_nothing_and_needs_no_torch(tmp_path):
    script = (
        "import sys; from emdash_guard.cli.app import app; import emdash_guard.report.fix;"
        "app(sys.argv[1:], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    with LoopbackServer() as server:
        url = server.url.replace("//", "//ada:secret@")
        options = ["fix", "--model=m", f"--endpoint={url}", "--plan", "--out=fixed", "--cache=c"]
        command = [sys.executable, "-c", script, *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "up to 598 requests" in done.stdout
    assert "secret" not in done.stdout
    assert not server.bodies
    assert not list(tmp_path.iterdir())


def test_prompts_with_a_system_turn_keep_it(fix, tmp_path):
    turns = ([("system", "Be kind."), ("user", f"Question {n}?")] for n in range(60))
    rows = [{"messages": [{"role": r, "content": c} for r, c in each]} for each in turns]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with LoopbackServer(model(primed)) as server:
        fix(server, *SMALL, "--prompts=own.jsonl")
        asked = [body for body in server.bodies if prompt_of(body) not in QUIZ]
        assert all(system_of(body).startswith("Be kind.") for body in asked)
        assert run_suite("fixed/fix.suite.yaml", "m", endpoint=server.url, cache="cache").passed


def test_only_the_prohibition_names_a_habit_and_a_long_list_is_cut_to_what_was_written():
    many = custom_marker("many", words=["zeal", *(f"word{n}" for n in range(2000))])
    shout = custom_marker("shout", pattern=r"[A-Z]{4,}")
    texts = candidates([many, shout, BUILT_IN["triad"]], [Document("Such zeal, OKAY?")])
    assert '- "zeal"\n- "OKAY"\n- a list of three' in texts["a prohibition"]
    for kind in ("a request for plain prose", "an example"):
        assert not any(map(Document(texts[kind]).count, [many, *BUILT_IN.values()]))
