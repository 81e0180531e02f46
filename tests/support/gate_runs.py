"""Writing suites and recorded responses, and running the real pytest on them."""

import json
import random
import textwrap
from contextlib import closing
from pathlib import Path

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.select import open_backend
from emdash_guard.gate.cases import load_suite
from emdash_guard.gate.runner import Runner, RunSettings
from tests.support.loopback import LoopbackServer, prompt_of

CLEAN = "A calm and ordinary sentence, with nothing odd about it. " * 7
DASHED = "A bold claim—and a twist. " + CLEAN


def varied(text, seed):
    """The text with CLEAN's words in another order: the same counts, in an answer of its own."""
    if not isinstance(text, str):
        return text
    words = CLEAN.split()
    random.Random(str(seed)).shuffle(words)
    return text.replace(CLEAN, " ".join(words) + " ")


def prompts(count, stem="Question"):
    return [f"{stem} {number}?" for number in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def recording(folder, answers, name="recorded.jsonl"):
    """`answers` maps each prompt to its response, or to a list of samples."""
    rows = [
        {"prompt": prompt, "response": varied(response, (prompt, sample))}
        for prompt, given in answers.items()
        for sample, response in enumerate(given if isinstance(given, list) else [given])
    ]
    return write_rows(Path(folder) / name, rows)


def suite(folder, prompt_list, body, name="release.suite.yaml"):
    path = Path(folder) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    text = f"prompts: {json.dumps(prompt_list)}\n{textwrap.dedent(body).strip()}\n"
    path.write_text(text, encoding="utf-8")
    return path


def results(suite_path, recording_path):
    backend = open_backend(BackendSettings(str(recording_path)))
    return _results(load_suite(suite_path, is_recorded=True), backend, suite_path.parent)


def live_results(suite_path, reply):
    """Of a model on a loopback server. `reply` is as for LoopbackServer."""
    with LoopbackServer(reply) as server:
        return _results(load_suite(suite_path), server.backend(), suite_path.parent)


def _results(cases, backend, cache):
    with closing(Runner(backend, cases, RunSettings(cache=cache))) as runner:
        return [runner.run(case) for case in cases]


def in_turn_by_prompt(answers):
    """A model that gives each prompt's listed answers one after another."""
    waiting = {prompt: iter(enumerate(given)) for prompt, given in answers.items()}

    def reply(body):
        sample, text = next(waiting[prompt_of(body)])
        return varied(text, (prompt_of(body), sample))

    return reply
