import json
from dataclasses import asdict

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.backends.recorded import RecordedRow
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import InputError, RequestError
from emdash_guard.model.request import Sampling
from tests.support.asking import ask, responses

WARM = Sampling(0.7, 0.9)


@pytest.fixture
def recorded(tmp_path):
    def make(*rows):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return open_backend(BackendSettings(str(path)))

    return make


def run_row(request, response):
    fields = asdict(request)
    stated = {name: fields[name] for name in ("messages", "format", "sampling", "sample")}
    return {"prompt": request.prompt, "response": response, "truncated": True, **stated}


def test_rows_are_samples_in_order_even_under_greedy(recorded, tmp_path):
    backend = recorded(*({"prompt": "p", "response": text} for text in "aab"))
    assert backend.samples_held(ask("p")) == 3
    got = ResponseGenerator(backend, tmp_path / "cache").respond(
        [ask("p", sample=i) for i in range(3)]
    )
    assert [r.answer for r in got] == ["a", "a", "b"]
    assert not (tmp_path / "cache").exists()
    with pytest.raises(RequestError, match="no sample 4"):
        responses(backend, [ask("p", sample=3)])


def test_a_run_replays_by_conversation_format_and_sampling(recorded):
    requests = [
        ask("p"),
        ask("p", system="Be dry."),
        ask("p", format="raw"),
        ask("p", sampling=WARM, sample=1),
        ask("p", sampling=WARM, sample=0),
    ]
    backend = recorded(*(run_row(request, str(i)) for i, request in enumerate(requests)))
    got = responses(backend, requests)
    assert [(r.answer, r.truncated) for r in got] == [(str(i), True) for i in range(5)]
    assert [backend.samples_held(request) for request in requests] == [1, 1, 1, 2, 2]
    with pytest.raises(RequestError, match="sampling"):
        responses(backend, [ask("p", sampling=Sampling(1))])


def test_one_sample_written_twice_counts_once(recorded):
    request = ask("p", sampling=WARM)
    backend = recorded(*(run_row(request, text) for text in ("Rain fell", "Rain fell", "Rain")))
    assert backend.samples_held(request) == 1


def test_whitespace_is_collapsed_and_reasoning_split_off(recorded):
    backend = recorded({"prompt": "Write. No dashes.", "response": "<think>a—b</think>Hi"})
    [response] = responses(backend, [ask("Write.\n\nNo dashes.")])
    assert (response.answer, response.reasoning) == ("Hi", "a—b")


def test_a_prompt_without_a_row_is_named(recorded):
    backend = recorded({"prompt": "p", "response": "a"})
    assert backend.samples_held(ask("Where am I?")) == 0
    with pytest.raises(RequestError, match="Where am I"):
        responses(backend, [ask("Where am I?")])


@pytest.mark.parametrize(
    "row", [{"prompt": ""}, {"prompt": "p", "sampling": "hot", "format": "json", "tags": {"a": 1}}]
)
def test_a_row_without_a_prompt_or_with_fields_of_its_own_is_still_a_reply(recorded, row):
    backend = recorded({"prompt": "p", "response": "a"}, {"response": "b", **row})
    assert [reply.response.answer for reply in backend.replies()] == ["a", "b"]


def test_a_spreadsheet_with_empty_cells(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("Prompt;Response;Sample;Truncated\r\np;a—b;;\r\np;c;1;TRUE\r\n", "utf-8-sig")
    got = responses(open_backend(BackendSettings(str(path))), [ask("p"), ask("p", sample=1)])
    assert [(r.answer, r.truncated) for r in got] == [("a—b", False), ("c", True)]


def test_two_models_are_refused_until_one_is_chosen(recorded, tmp_path):
    backend = recorded(*({"model": name, "prompt": "p", "response": name} for name in "ab"))
    with pytest.raises(InputError, match=r"'a', 'b'.*--emdash-where=model=b"):
        backend.samples_held(ask("p"))
    chosen = open_backend(BackendSettings(str(tmp_path / "rows.jsonl"), where=["model=b"]))
    assert [response.answer for response in responses(chosen, [ask("p")])] == ["b"]


def test_each_row_is_matched_once_however_many_samples_are_asked(recorded, monkeypatch):
    matched = []
    monkeypatch.setattr(RecordedRow, "answers", lambda row, *_: not matched.append(row))
    backend = recorded(*({"prompt": "p", "response": str(n)} for n in range(500)))
    got = responses(backend, [ask("p", sample=n) for n in range(500)])
    assert ([int(response.answer) for response in got], len(matched)) == (list(range(500)), 500)
