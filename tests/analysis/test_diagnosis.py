"""One list of known markers and new wording, from a file or a model, and the suite made from it."""

import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.discover_usual import usual_figures
from benchmarks.real_outputs import ESSAYS
from emdash_guard import shipped
from emdash_guard.analysis.discover.diagnosis import diagnose
from emdash_guard.analysis.discover.known import USUAL_FIGURES
from emdash_guard.analysis.discover.sampling import shipped_prompts
from emdash_guard.cli.app import app
from emdash_guard.gate.cases import load_suite
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.records.prompts import read_prompts
from emdash_guard.records.responses import read_responses
from emdash_guard.run_suite import run_suite
from tests.analysis.test_discover import TIC, adding, answers
from tests.support.gate_runs import write_rows
from tests.support.loopback import LoopbackServer, completion, prompt_of
from tests.support.study_data import RECORDED, study_file

PLAIN = answers("plain", 60)
QUIZ = {p.text: p.expected.options[0] for p in read_prompts(shipped.SUITES / "prompts/sanity.yaml")}


def names(*sides):
    return [habit.marker.name for habit in diagnose(*sides).habits]


def dashing(number, sentences, dash="—"):
    return [*sentences[:4], sentences[4].replace(" ", dash, number % 2), *sentences[5:]]


def labelling(number, sentences):
    items = ["\n- **{}**: {}".format(*sentence.split(" ", 1)) for sentence in sentences[3:]]
    return [*sentences[:3], *items] if number % 2 else sentences


@pytest.mark.parametrize("reference", [None, PLAIN], ids=["alone", "against a reference"])
@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (dashing, "em_dash"),
        (labelling, "bold"),
        (adding("Here's a list of them:\n", 2, at=0), "preamble"),
        (adding("Let me know if you have any other questions.", 2, at=6), "closing_offer"),
        (adding("Delve.", 2), "stock_words"),
        (adding(f"{TIC}.", 2), "habit_make_no_mistake_about_it"),
    ],
)
def test_one_habit_appears_once_and_under_its_built_in_name(edit, name, reference):
    found = names(answers(0, 60, edit), reference)
    assert [each for each in found if each != "bullet"] == [name]


def test_mixed_dashes_are_one_habit_and_the_commoner_habit_comes_first():
    def edit(number, sentences):
        return dashing(1, sentences, "—" if number % 2 else " – ")

    ours = answers(0, 60, lambda n, sentences: adding(f"{TIC}.", 3, 1)(n, edit(n, sentences)))
    habits = diagnose(ours).habits
    assert [(h.marker.name, h.kind, h.responses.share) for h in habits] == [
        ("dash", "punctuation", 1),
        ("habit_make_no_mistake_about_it", "phrase", pytest.approx(1 / 3)),
    ]


def test_answers_that_were_cut_short_do_not_dilute_a_habit_of_endings():
    whole = answers(0, 20, adding("Hope this helps!", 2, at=6))
    cut = [(prompt, text, True) for prompt, text, _ in PLAIN[20:]]
    [habit] = diagnose([*whole, *cut]).habits
    assert (habit.marker.name, habit.responses.share) == ("closing_offer", 0.5)


def test_plain_answers_have_no_habit_but_loops_are_not_called_clean():
    assert (diagnose(PLAIN).habits, diagnose(PLAIN).enough_evidence) == ([], True)
    loops = [(prompt, "and so—it goes " * 80, True) for prompt, _, _ in PLAIN[:30]]
    found = diagnose([*loops, *PLAIN[30:]])
    assert (found.habits, found.enough_evidence, found.broken) == ([], False, {"loop": 30})


def test_sixty_real_answers_are_enough_and_their_halves_do_not_differ():
    rows = read_responses(RECORDED / "smollm3-3b_reasoning-off.jsonl")
    real = [(row.prompt, row.answer, row.truncated) for row in rows]
    found = names(real)
    assert "preamble" in found
    assert len({"bold", "bold_label"} & set(found)) == 1
    assert names(real[::2], real[1::2]) == []


def test_every_built_in_marker_has_a_figure_to_compare_with():
    usual = json.loads(USUAL_FIGURES.read_bytes())
    assert usual["base_models"].keys() | usual["shipped_limits"].keys() == BUILT_IN.keys()


def test_the_figures_of_base_models_are_up_to_date():
    assert usual_figures(study_file(ESSAYS[0]).parent) == json.loads(USUAL_FIGURES.read_bytes())


@pytest.fixture
def run(pytester, monkeypatch):
    for name in ("EMDASH_MODEL", "EMDASH_ENDPOINT", "PYTEST_ADDOPTS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(pytester.path / "cache"))
    return lambda *arguments: CliRunner().invoke(app, ["discover", *map(str, arguments)])


def next_command(result):
    assert result.exit_code == 0, result.exception
    return shlex.split(result.stdout.splitlines()[-1])


def model(edit=lambda number, sentences: sentences):
    """It knows the easy questions, and gives each other prompt an answer of its own."""
    numbers = {prompt.text: number for number, prompt in enumerate(shipped_prompts())}
    texts = [text for _, text, _ in answers("model", len(numbers), edit)]
    return lambda body: QUIZ.get(prompt_of(body)) or texts[numbers[prompt_of(body)]]


def habitual(number, sentences):
    return dashing(number, adding(f"{TIC}.", 3, at=1)(number, sentences))


def test_a_models_suite_fails_on_its_habits_and_passes_once_they_are_gone(run, pytester):
    path, system = Path("a folder/it's.suite.yaml"), 'Be brief.\n\n# Say: "no"'
    with LoopbackServer(model(habitual)) as server:
        url = server.url.replace("//", "//me:secret@")
        result = run("--model=m", f"--endpoint={url}", "--suite", path, "--system", system)
        sent = len(server.bodies)
        assert f"sends {sent} requests" in result.stderr
        assert "secret" not in result.output + path.read_text()
        program, *arguments = next_command(result)
        assert (program, arguments[0]) == ("pytest", str(path))
        gate = pytester.runpytest_subprocess(*arguments, "--emdash-reuse-endpoint", "-rp")
        gate.assert_outcomes(passed=1, failed=2)
        gate.stdout.fnmatch_lines(["PASSED*easy questions*"])
        assert len(server.bodies) == sent
    systems = [b["messages"][0]["content"] for b in server.bodies if len(b["messages"]) > 1]
    assert systems.count(system) == len(shipped_prompts())
    with LoopbackServer(model()) as fixed:
        assert run_suite(path, "m", endpoint=fixed.url).passed


def test_a_file_gives_a_suite_that_runs_on_it(run):
    rows = [
        {"prompt": prompt, "text": text, "model": name}
        for name, side in (("old one", PLAIN), ("new one", answers(0, 60, habitual)))
        for prompt, text, _ in side
    ]
    write_rows(Path("my log.jsonl"), rows)
    assert "mixes the responses of 2" in str(run("my log.jsonl", "--suite=a.suite.yaml").exception)
    _, _, *again = next_command(run("--model=my log.jsonl", "--where=model=new one"))
    assert next_command(run(*again)) == [
        *("pytest", "habits.suite.yaml", "--model=my log.jsonl", "--emdash-where=model=new one")
    ]
    results = run_suite("habits.suite.yaml", "my log.jsonl", where="model=new one").results
    assert [result.passed for result in results.values()] == [False, False]
    assert run_suite("habits.suite.yaml", "my log.jsonl", where="model=old one").passed

    run(*again, "--force", "--prompts=my log.jsonl")
    cases = load_suite(Path("habits.suite.yaml"))
    assert [len(case.groups[0].prompts) for case in cases] == [60, 60, len(QUIZ)]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--suite=kept.suite.yaml"], "--force"),
        (["--suite=habits.yaml"], "ends in .suite.yaml"),
        (["--suite=a.suite.yaml", "--out=./a.suite.yaml"], "same file"),
        (["--against=absent.jsonl"], "no such file"),
        (["--prompts=german.txt"], "German needs a reference"),
        (["--where=lang=en"], "--where is for reading a file"),
        (["kept.suite.yaml"], "either a model"),
    ],
)
def test_a_mistake_is_refused_before_any_request(run, arguments, problem):
    Path("kept.suite.yaml").write_text("# Mine.")
    Path("german.txt").write_text("Warum ist das eine gute Idee, und was kostet sie uns nicht?")
    with LoopbackServer() as server:
        assert problem in str(run("--model=m", f"--endpoint={server.url}", *arguments).exception)
    assert (server.bodies, Path("kept.suite.yaml").read_text()) == ([], "# Mine.")


def test_nonsense_or_reasoning_alone_is_not_called_clean(run):
    Path("prompts.txt").write_text("\n".join(prompt for prompt, _, _ in PLAIN[:12]))

    def discover(reply):
        with LoopbackServer(reply) as server:
            return run("--model=m", f"--endpoint={server.url}", "--prompts=prompts.txt", "--json")

    result = discover(lambda body: answers(prompt_of(body), 1)[0][1])
    printed = json.loads(result.stdout)
    assert (printed["habits"], printed["enough_evidence"]) == ([], False)
    assert "may be broken" in result.stderr
    result = discover(lambda body: completion(body, "<think>Well—let me see.</think>"))
    assert "12 were blank, failed or only reasoning" in str(result.exception)
