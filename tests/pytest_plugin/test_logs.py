"""Gating a log: every reply is judged, and the gate counts what `score` counts."""

import csv
import json
import random

import pytest

from emdash_guard.analysis.score import score_groups
from emdash_guard.errors import InputError
from emdash_guard.gate.run_folder import read_run
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.records.responses import grouped_responses
from tests.support.gate_runs import CLEAN, DASHED, prompts, results, suite, varied, write_rows
from tests.support.loopback import LoopbackServer

TESTS = "tests: [{name: replies, rate: {max: 0.5}}]"


def write_suite(folder, text=TESTS):
    (folder / "log.suite.yaml").write_text(text)
    return folder / "log.suite.yaml"


def conversations(chance):
    """Some share their questions and even their replies, and some end on the user's turn."""
    for _ in range(chance.randint(2, 8)):
        turns = [{"role": "system", "content": "Be brief—always."}] * chance.randint(0, 1)
        for _ in range(chance.randint(1, 4)):
            reply = chance.choice([CLEAN, DASHED, f"So—{DASHED}"])
            turns.append({"role": "user", "content": f"Question—{chance.randint(0, 3)}?"})
            turns.append({"role": "assistant", "content": varied(reply, chance.random())})
        yield turns + [{"role": "user", "content": "Thanks—bye."}] * chance.randint(0, 1)


def nested(path, chats):
    return write_rows(path.with_suffix(".jsonl"), [{"messages": turns} for turns in chats])


def a_turn_a_row(path, chats):
    rows = [{"conversation_id": n, **turn} for n, turns in enumerate(chats) for turn in turns]
    return write_rows(path.with_suffix(".jsonl"), rows)


def json_in_cells(path, chats):
    with path.with_suffix(".csv").open("w", newline="", encoding="utf-8") as file:
        rows = ([n, json.dumps(turns)] for n, turns in enumerate(chats))
        csv.writer(file).writerows([["id", "messages"], *rows])
    return path.with_suffix(".csv")


def a_reply_a_row(path, chats):
    rows = [
        {
            "prompt": turns[at - 1]["content"],
            "response": turn["content"],
            "format": "markdown",
            "reasoning_effort": ["low", "high"][at % 4 // 2],
            "sample": 0,
        }
        for turns in chats
        for at, turn in enumerate(turns)
        if turn["role"] == "assistant"
    ]
    return write_rows(path.with_suffix(".jsonl"), rows)


def scored(path):
    dash = BUILT_IN["em_dash"]
    [score] = score_groups(grouped_responses([path]), [dash], ["chars"], "prose")
    return score.answered, score.count(dash), score.sizes["chars"]


@pytest.mark.parametrize("layout", [nested, a_turn_a_row, json_in_cells, a_reply_a_row])
@pytest.mark.parametrize("seed", range(10))
def test_score_and_the_gate_count_every_reply(tmp_path, layout, seed):
    chats = list(conversations(random.Random(seed)))
    replies = [t["content"] for turns in chats for t in turns if t["role"] == "assistant"]
    path = layout(tmp_path / "log", chats)
    [group] = results(write_suite(tmp_path), path)[0].groups
    assert (group.answers, group.marks, group.size) == scored(path)
    assert (group.answers, group.marks) == (len(replies), "".join(replies).count("—"))


@pytest.mark.parametrize("workers", [(), ("-n1",)])
def test_the_run_keeps_every_reply_and_gives_the_same_verdict_again(project, workers):
    path = nested(project.path / "log", conversations(random.Random(1)))
    both = f"decoding: {{cold: {{temperature: 0}}, warm: {{temperature: 1}}}}\n{TESTS}"
    name = write_suite(project.path, both).name
    run = project.runpytest(name, "--model=log.jsonl", "--emdash-out=run", *workers)
    run.assert_outcomes(failed=2)
    assert scored(project.path / "run") == scored(path)
    project.runpytest(name, "--model=run", "--emdash-out=again")
    first, again = (read_run(project.path / folder).results for folder in ("run", "again"))
    assert [r.checks for r in again.values()] == [r.checks for r in first.values()]


def test_a_row_with_no_reply_is_reported_and_stops_nothing(project):
    rows = [{"messages": turns} for turns in conversations(random.Random(2))]
    write_rows(project.path / "log.jsonl", [*rows, {"event": "login", "user": 7}])
    run = project.runpytest(write_suite(project.path).name, "--model=log.jsonl")
    run.stdout.fnmatch_lines(["*breaks the bound*", "Left out 1 row with no reply to judge*"])


def test_a_long_conversation_is_not_stored_again_with_each_reply(project):
    turns = [
        {"role": role, "content": varied(CLEAN, (n, role)) * 10}
        for n in range(100)
        for role in ("user", "assistant")
    ]
    path = nested(project.path / "log", [turns])
    name = write_suite(project.path, f"allow_answers: loop\n{TESTS}").name
    assert project.runpytest(name, "--model=log.jsonl", "--emdash-out=run").ret == 0
    assert scored(project.path / "run") == scored(path)
    assert (project.path / "run/responses.jsonl").stat().st_size < 10 * path.stat().st_size


def test_tags_choose_among_a_logs_rows(tmp_path):
    rows = [
        {"prompt": prompt, "response": varied(text, prompt), "category": category}
        for category, text in (("ads", DASHED), ("law", CLEAN), ("misc", DASHED))
        for prompt in prompts(12, category)
    ]
    path = write_rows(tmp_path / "log.jsonl", rows)
    tests = """tests:
      - {name: a, tags: law, rate: {max: 0.5}}
      - {name: b, exclude_tags: law, rate: {max: 0.5}}
      - {name: c, cliff: {high: ads, low: law, min_ratio: 3}}"""
    found = results(write_suite(tmp_path, tests), path)
    assert [(r.passed, r.answers) for r in found] == [(True, 12), (False, 24), (True, 24)]
    with pytest.raises(InputError, match="no prompt has the tag or category 'lawn'"):
        results(write_suite(tmp_path, f"exclude_tags: lawn\n{TESTS}"), path)


def test_a_whole_log_pairs_up_with_a_baseline_that_listed_its_prompts(project):
    name = suite(project.path, prompts(60)[::-1], TESTS, "log.suite.yaml").name
    project.runpytest(name, "--model=clean.jsonl", "--emdash-out=old")
    write_suite(project.path)
    assert project.runpytest(name, "--model=clean.jsonl", "--emdash-baseline=old").ret == 0


def test_a_model_that_repeated_itself_does_not_pass_when_its_run_is_replayed(project):
    name = suite(project.path, prompts(20), TESTS, "log.suite.yaml").name
    with LoopbackServer(lambda body: "I would rather not say.") as server:
        options = [f"--emdash-endpoint={server.url}", "--emdash-cache=cache", "--emdash-out=run"]
        assert project.runpytest(name, "--model=m", *options).ret == 1
    assert project.runpytest(name, "--model=run", "--emdash-out=again").ret == 1
    project.runpytest(name, "--model=again").stdout.fnmatch_lines(["*are alike*"])
