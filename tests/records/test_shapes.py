"""Other tools' output and people's own logs, as responses and as prompts."""

import gzip
import json
import zipfile

import pytest

from emdash_guard.errors import InputError
from emdash_guard.records.prompts import read_prompt_file
from emdash_guard.records.responses import read_responses

Q, A = "Where is the ferry?", "Late—as ever."
USER, ASSISTANT = {"role": "user", "content": Q}, {"role": "assistant", "content": A}
SYSTEM = {"role": "system", "content": "Be dry."}
COMPLETION = {"choices": [{"message": ASSISTANT, "finish_reason": "stop"}]}
BLOCKS = [{"type": "thinking", "thinking": "a—b"}, {"type": "text", "text": A}]
CLAUDE = {"role": "assistant", "content": BLOCKS, "stop_reason": "end_turn"}
SAMPLE = {"input": Q, "target": "No.", "messages": [USER, ASSISTANT], "output": COMPLETION}
PROMPTFOO = {"provider": {"id": "m"}, "prompt": {"raw": Q}, "response": {"output": A}}


def node(role, text, parent=None):
    message = {"author": {"role": role}, "content": {"content_type": "text", "parts": [text]}}
    return {"message": message, "parent": parent}


def saved(tmp_path, *rows, name="rows.jsonl"):
    (tmp_path / name).write_text("\n".join(r if type(r) is str else json.dumps(r) for r in rows))
    return tmp_path / name


SHAPES = {
    "prediction": ({"question": Q, "answer": "It is on time.", "prediction": A}, Q),
    "llm_output": ({"text": Q, "llm_output": A}, Q),
    "modelAnswer": ({"prompt": Q, "reference_answer": "On time.", "modelAnswer": A}, Q),
    "messages": ({"messages": [USER | {"role": "USER"}, ASSISTANT | {"role": "Assistant"}]}, Q),
    "chat": ({"chat": [USER, ASSISTANT | {"content": [{"type": "text", "value": A}]}]}, Q),
    "reply in messages": ({"messages": [USER, ASSISTANT | {"content": {"answer": A}}]}, Q),
    "conversations": (
        {"conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": A}]},
        Q,
    ),
    "MT-Bench": ({"question_id": 1, "choices": [{"index": 0, "turns": [A]}]}, None),
    "OpenAI batch": (
        {"custom_id": "a", "response": {"status_code": 200, "body": COMPLETION}},
        None,
    ),
    "Anthropic batch": ({"custom_id": "a", "result": {"type": "ok", "message": CLAUDE}}, None),
    "Anthropic message": (CLAUDE, None),
    "OpenAI Responses": (
        {
            "object": "response",
            "status": "completed",
            "output": [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a—b"}]},
                {"type": "message", **ASSISTANT, "content": [{"type": "output_text", "text": A}]},
            ],
        },
        None,
    ),
    "Gemini": ({"candidates": [{"content": {"role": "model", "parts": [{"text": A}]}}]}, None),
    "lm-eval": ({"target": "No.", "arguments": {"gen_args_0": {"arg_0": Q}}, "resps": [[A]]}, Q),
    "inspect-ai": ({"eval": {"scorers": [{"name": "match"}]}, "samples": [SAMPLE]}, Q),
    "promptfoo": ({"results": {"prompts": [{"raw": Q}], "results": [PROMPTFOO]}}, Q),
    "ChatGPT export": (
        {
            "mapping": {
                "q": node("user", Q),
                "regenerated": node("assistant", "Gone.", "q"),
                "a": node("assistant", A, "q"),
            },
            "current_node": "a",
        },
        Q,
    ),
    "response.choices": ({"request": {"messages": [USER]}, "response": COMPLETION}, Q),
}
FIELDS = {
    "MT-Bench": "choices.turns",
    "OpenAI batch": "response.body.choices",
    "Anthropic batch": "result",
    "Anthropic message": "content",
    "OpenAI Responses": "output",
    "Gemini": "candidates.content",
    "ChatGPT export": "mapping",
}


@pytest.mark.parametrize("field", SHAPES)
def test_the_models_words_are_read_and_their_field_is_named(tmp_path, field):
    record, prompt = SHAPES[field]
    [response] = read_responses(saved(tmp_path, record, name="rows.json"))
    assert (response.answer, response.prompt) == (A, prompt)
    assert FIELDS.get(field, field) in response.read_from


def test_compressed_files(tmp_path):
    (tmp_path / "r.csv.gz").write_bytes(gzip.compress(f"prompt,response\n{Q},{A}".encode()))
    with zipfile.ZipFile(tmp_path / "log.eval", "w", zipfile.ZIP_DEFLATED) as log:
        log.writestr("header.json", "{}")
        log.writestr("samples/1_epoch_1.json", json.dumps(SAMPLE))
    for name in ("r.csv.gz", "log.eval"):
        assert [(r.prompt, r.answer) for r in read_responses(tmp_path / name)] == [(Q, A)]


@pytest.mark.parametrize(
    ("failed", "good"),
    [
        ({"custom_id": "b", "response": None, "error": {"code": "expired"}}, "OpenAI batch"),
        ({"custom_id": "b", "response": {"status_code": 500, "body": {}}}, "OpenAI batch"),
        ({"custom_id": "b", "result": {"type": "expired"}}, "Anthropic batch"),
        (CLAUDE | {"stop_reason": "refusal"}, "Anthropic message"),
        ({"question_id": 2, "choices": [{"turns": ["$ERROR$"]}]}, "MT-Bench"),
    ],
)
def test_a_failed_row_is_unanswered_even_as_the_first(tmp_path, failed, good):
    first, second = read_responses(saved(tmp_path, failed, SHAPES[good][0]))
    assert (first.answer, bool(first.fault), second.answer, second.fault) == ("", True, A, None)


def test_a_failed_assertion_is_still_an_answer(tmp_path):
    [response] = read_responses(saved(tmp_path, PROMPTFOO | {"error": "Expected 'on time'"}))
    assert (response.answer, response.fault) == (A, None)


@pytest.mark.parametrize("fields", [("response_a", "response_b"), ("output", "completion")])
def test_two_fields_that_compete_are_refused_by_name(tmp_path, fields):
    path = saved(tmp_path, dict(zip(fields, (A, "It is on time."), strict=True)))
    with pytest.raises(InputError, match=f"'{fields[0]}', '{fields[1]}'.*--text-field"):
        list(read_responses(path))
    assert [r.answer for r in read_responses(path, fields[0])] == [A]


def turns(path, **options):
    prompts = read_prompt_file(path, **options).prompts
    return [[(turn.role, turn.content) for turn in prompt.turns] for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("p.jsonl", [{"system": "Be dry.", "prompt": Q}]),
        ("p.jsonl", [{"prompt": Q, "messages": [SYSTEM, USER]}]),
        ("p.jsonl", [{"messages": [SYSTEM | {"role": "developer"}, USER, ASSISTANT]}]),
        ("p.jsonl", [{"custom_id": "a", "url": "/v1", "body": {"messages": [SYSTEM, USER]}}]),
        ("p.jsonl", [{"custom_id": "a", "params": {"system": "Be dry.", "messages": [USER]}}]),
        ("p.csv", ["System Prompt;Question", f"Be dry.;{Q}"]),
        ("p.csv", ["system,user_message,agent_reply", f"Be dry.,{Q},{A}"]),
        ("p.tsv", ["messages", json.dumps([SYSTEM, USER])]),
        (
            "p.csv",
            ["chat_id,turn,role,text", f"7,3,assistant,{A}", "7,1,system,Be dry.", f"7,2,user,{Q}"],
        ),
    ],
    ids=range(9),
)
def test_all_of_a_prompt_is_kept_and_a_logs_last_reply_is_not(tmp_path, name, rows):
    assert turns(saved(tmp_path, *rows, name=name)) == [[("system", "Be dry."), ("user", Q)]]


@pytest.mark.parametrize("field", ["context", "input"])
def test_what_an_instruction_is_about_is_sent_with_it(tmp_path, field):
    path = saved(tmp_path, {"instruction": "Shorten this.", field: Q})
    assert turns(path) == [[("user", f"Shorten this.\n\n{Q}")]]
    assert read_prompt_file(path).read_from == f"instruction, {field}"


def test_a_tools_turn_stays_tied_to_its_call(tmp_path):
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    used = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "at sea"},
    ]
    [prompt] = read_prompt_file(saved(tmp_path, {"messages": [USER, *used, ASSISTANT]})).prompts
    assert [turn.as_data() for turn in prompt.turns] == [USER, used[0] | {"content": ""}, used[1]]


def test_a_column_with_a_name_of_its_own_is_named(tmp_path):
    path = saved(tmp_path, "subject,complaint", f"Ferry,{Q}", name="p.csv")
    with pytest.raises(InputError, match="prompt_field"):
        turns(path)
    assert turns(path, prompt_field="subject,complaint") == [[("user", f"Ferry\n\n{Q}")]]


def test_a_prompt_with_a_picture_is_refused_and_not_cut(tmp_path):
    parts = [{"type": "text", "text": Q}, {"type": "image_url", "image_url": {"url": "a.png"}}]
    with pytest.raises(InputError, match="not text"):
        turns(saved(tmp_path, {"messages": [USER | {"content": parts}]}))
