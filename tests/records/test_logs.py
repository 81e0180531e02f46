"""Every reply of a log is read once, and nothing else is, however the log is laid out."""

import csv
import json
import random

import openpyxl
import pandas
import pyarrow.parquet
import pytest

from emdash_guard.errors import InputError
from emdash_guard.model.checkpoint import recording
from emdash_guard.records import logs
from emdash_guard.records.responses import read_responses

Q1, A1 = "When does the ferry—the red one—leave?", "It leaves at nine—on the dot."
Q2, A2 = "And when is it back?", "It is back by noon, as a rule."
ASIDE = "Check the table—twice—first."
BOTH = [(Q1, A1), (Q2, A2)]


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


def completion(text, **more):
    return {"id": "c", "choices": [{"index": 0, "message": bot(text), **more}]}


CHAT = [user(Q1), bot(A1), user(Q2), bot(A2)]
CALL = {"id": "k", "type": "function", "function": {"name": "look", "arguments": ASIDE}}
EXAMPLES = [user("An example—short?"), bot("An example—short.")]


def save(folder, rows, name="log.jsonl"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def save_csv(folder, rows):
    with (folder / "log.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list({name: 0 for row in rows for name in row}))
        writer.writeheader()
        for row in rows:
            writer.writerow({n: v if type(v) is str else json.dumps(v) for n, v in row.items()})
    return folder / "log.csv"


def flat(value, prefix=""):
    if not isinstance(value, dict | list):
        return {prefix[:-1]: "" if value is None else value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for name, item in items for k, v in flat(item, f"{prefix}{name}.").items()}


def read(path, **options):
    return [(r.prompt, r.answer) for r in read_responses(path, **options)]


def each(row):
    return [row(question, answer) for question, answer in BOTH]


def langchain(kind, text):
    return {"lc": 1, "id": ["langchain", f"{kind}Message"], "kwargs": {"content": text}}


def block(role, kind, **part):
    message = {"role": role, "content": [{"type": kind, **part}]}
    return {"type": role, "sessionId": "s", "message": message}


def span(question, answer):
    texts = {"gen_ai.prompt.0.content": question, "gen_ai.completion.0.content": answer}
    texts |= {"gen_ai.prompt.0.role": "user", "gen_ai.completion.0.role": "assistant"}
    return {"attributes": [{"key": k, "value": {"stringValue": v}} for k, v in texts.items()]}


def item(**payload):
    return {"type": "response_item", "payload": payload}


LOGS = {
    "a conversation": [{"messages": CHAT}],
    "ends on the user": [{"messages": [*CHAT, user("Thanks—bye.")]}],
    "an unusual name": [{"task": 3, "traj": CHAT}],
    "deep inside": [{"run": {"state": {"turns": CHAT}}}],
    "tools between": [
        {
            "messages": [
                user(Q1),
                bot(None, tool_calls=[CALL]),
                {"role": "tool", "content": ASIDE},
                bot(A1, reasoning_content=ASIDE),
                *CHAT[2:],
            ]
        }
    ],
    "pairs": [{"chat": [[Q1, A1], [Q2, A2]]}],
    "exchanges": [{"dialog": [{"user": Q1, "bot": A1}, {"user": Q2, "bot": A2}]}],
    "a transcript": [{"text": f"Human: {Q1}\n\nAssistant: {A1}\n\nHuman: {Q2}\n\nAssistant: {A2}"}],
    "a template": [
        {
            "text": "<|begin_of_text|>"
            + "".join(
                f"<|start_header_id|>{m['role']}<|end_header_id|>\n\n{m['content']}<|eot_id|>"
                for m in CHAT
            )
        }
    ],
    "a growing conversation": [{"messages": CHAT[:2]}, {"messages": CHAT}],
    "a growing request": [
        {"messages": CHAT[:1], "response": A1},
        {"messages": CHAT[:3], "response": A2},
    ],
    "examples in the request": each(lambda q, a: {"messages": [*EXAMPLES, user(q)], "output": a}),
    "examples in a transcript": each(
        lambda q, a: {
            "prompt": [*EXAMPLES, user(q)],
            "generated_text": [*EXAMPLES, user(q), bot(a)],
        }
    ),
    "a copy of the last reply": [{"messages": CHAT, "response": A2}],
    "a copy of the first reply": [{"prompt": Q1, "response": A1, "messages": CHAT}],
    "an extracted answer": [{"messages": CHAT, "final_answer": "noon"}],
    "a rollout of several turns": [{"prompt": CHAT[:1], "completion": CHAT[1:]}],
    "a gateway": each(
        lambda q, a: {"request": {"messages": [*EXAMPLES, user(q)]}, "response": completion(a)}
    ),
    "an invocation log": each(
        lambda q, a: {
            "input": {"inputBodyJson": {"messages": [user([{"text": q}])]}, "inputTokenCount": 4},
            "output": {
                "outputContentType": "application/json",
                "outputBodyJson": {"output": {"message": bot([{"text": a}])}},
                "outputTokenCount": 9,
            },
        }
    ),
    "parts": each(
        lambda q, a: {
            "request": {"contents": [{"role": "user", "parts": [{"text": q}]}]},
            "response": {
                "candidates": [
                    {"content": {"parts": [{"text": ASIDE, "thought": True}, {"text": a}]}}
                ]
            },
        }
    ),
    "serialised objects": each(
        lambda q, a: {
            "inputs": {"messages": [[langchain("Human", q)]]},
            "outputs": {
                "generations": [[{"text": a, "message": langchain("AI", a)}]],
                "llm_output": {"token_usage": {"completion_tokens": 9}},
            },
        }
    ),
    "span attributes": each(
        lambda q, a: {
            "attributes": {
                "gen_ai.prompt.0.role": "user",
                "gen_ai.prompt.0.content": q,
                "gen_ai.completion.0.role": "assistant",
                "gen_ai.completion.0.content": a,
                "gen_ai.usage.completion": 9,
            }
        }
    ),
    "span messages": each(
        lambda q, a: {
            "llm.input_messages": [{"message.role": "user", "message.content": q}],
            "llm.output_messages": [{"message.role": "assistant", "message.content": a}],
            "llm.token_count.completion": 9,
        }
    ),
    "a trace with other steps": [
        {"type": "SPAN", "input": Q1, "output": A1},
        {"type": "TOOL", "input": "{}", "output": ASIDE},
        *each(lambda q, a: {"type": "GENERATION", "input": [user(q)], "output": bot(a)}),
    ],
    "an engine's outputs": each(
        lambda q, a: {"prompt": q, "outputs": [{"index": 0, "text": a, "token_ids": [1, 2]}]}
    ),
    "a chain's outputs": each(
        lambda q, a: {"input": {"question": q}, "output": {"answer": a, "sources": [ASIDE]}}
    ),
    "an echoed prompt": each(lambda q, a: {"prompt": q, "generated_text": f"{q} {a}"}),
    "an echoed template": each(
        lambda q, a: {"prompt": q, "output": f"system\nBe—dry.\nuser\n{q}\nassistant\n{a}"}
    ),
    "a history of pairs": [
        {"instruction": Q1, "output": A1, "history": []},
        {"instruction": Q2, "output": A2, "history": [[Q1, A1]]},
    ],
    "a record inside a log's message": each(
        lambda q, a: {"time": 1, "message": json.dumps({"prompt": q, "response": a})}
    ),
    "an export of spans": each(
        lambda q, a: {"resourceSpans": [{"scopeSpans": [{"spans": [span(q, a)]}]}]}
    ),
    "a turn an event": [
        {"event": "page_view", "text": ASIDE},
        *({"event": f"{m['role']}_message", "text": m["content"]} for m in CHAT),
    ],
    "a tree": [
        {
            "chat": {
                "history": {
                    "currentId": "n3",
                    "messages": {f"n{n}": {"parentId": f"n{n - 1}", **CHAT[n]} for n in range(4)},
                }
            }
        }
    ],
    "two layouts": [{"prompt": Q1, "response": A1}, {"messages": CHAT[2:]}],
    "two names": [{"prompt": Q1, "response": A1}, {"prompt": Q2, "completion": A2}],
    "a turn a row": [{"chat_id": 1, **message} for message in CHAT],
    "a turn a row, in parts": [
        {"chat_id": 1, **m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT
    ],
    "an exchange, then a turn a row": [{"prompt": Q1, "response": A1}, *CHAT[2:]],
    "a turn a row, last first": [{"chat_id": 1, "turn": n, **CHAT[n]} for n in (3, 2, 1, 0)],
    "a turn a row, unusual names": [
        {"who": who, "said": m["content"]}
        for who, m in zip(["Client", "Bot"] * 2, CHAT, strict=True)
    ],
    "a coding session": [
        {"type": "summary", "summary": ASIDE},
        block("user", "text", text=Q1),
        block("assistant", "thinking", thinking=ASIDE),
        block("assistant", "tool_use", name="look", input={"note": ASIDE}),
        block("user", "tool_result", content=ASIDE),
        block("assistant", "text", text=A1),
        {"type": "system", "subtype": "hook", "sessionId": "s"},
        block("user", "text", text=Q2),
        block("assistant", "text", text=A2),
    ],
    "a session of events": [
        {"type": "session_meta", "payload": {"id": "s", "instructions": ASIDE}},
        item(type="message", **user([{"type": "input_text", "text": Q1}])),
        item(type="function_call", name="look", arguments="{}"),
        item(type="function_call_output", output=ASIDE),
        {"type": "event_msg", "payload": {"type": "agent_message", "message": A1}},
        item(type="message", **bot([{"type": "output_text", "text": A1}])),
        *(item(type="message", **message) for message in CHAT[2:]),
    ],
}


@pytest.mark.parametrize("layout", LOGS)
@pytest.mark.parametrize("stored", ["objects", "JSON in cells", "flattened"])
def test_every_reply_is_read_with_its_prompt(tmp_path, layout, stored):
    rows = [flat(row) for row in LOGS[layout]] if stored == "flattened" else LOGS[layout]
    assert read((save if stored == "objects" else save_csv)(tmp_path, rows)) == BOTH


def test_a_reply_has_the_turns_before_it(tmp_path):
    replies = read_responses(save(tmp_path, [{"system": "Be dry.", "messages": CHAT}]))
    texts = [[turn.text for turn in reply.asked.turns] for reply in replies]
    assert texts == [["Be dry.", Q1], ["Be dry.", Q1, A1, Q2]]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("ends_on_user", [False, True])
def test_growing_histories_in_any_order_count_each_reply_once(tmp_path, seed, ends_on_user):
    rows, replies = [], []
    for chat in range(4):
        turns = [user("Hello")]
        for turn in range(chat + 1):
            replies.append(f"Reply {turn} of chat {chat}.")
            turns = [*turns, bot(replies[-1]), user("Go on.")]
            rows.append({"messages": turns if ends_on_user else turns[:-1]})
    random.Random(seed).shuffle(rows)
    assert sorted(answer for _, answer in read(save(tmp_path, rows))) == sorted(replies)


def test_conversations_that_open_alike_or_are_equal_all_count(tmp_path):
    rows = [{"messages": [*CHAT[:3], bot(last)]} for last in (A2, A2, "Never.")]
    assert len(read(save(tmp_path, rows))) == 6


def test_a_very_long_log_with_no_ids_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_TURNS", 5)
    assert read(save(tmp_path, CHAT * 6)) == BOTH * 6


def test_users_turns_far_down_a_file_are_not_replies(tmp_path):
    rows = [*[bot(A1)] * 120, user(Q1)]
    assert {answer for _, answer in read(save(tmp_path, rows))} == {A1}


def test_a_log_of_turns_with_no_text_is_refused(tmp_path):
    with pytest.raises(InputError, match="each turn's text"):
        read(save_csv(tmp_path, [{"chat_id": 1, "role": message["role"]} for message in CHAT]))


def test_naming_the_text_of_a_turn_does_not_count_the_users(tmp_path):
    assert read(save(tmp_path, CHAT), text_field="content") == BOTH


def test_rows_with_no_answer_are_told_apart_and_stop_nothing(tmp_path):
    rows = [
        *[{"event": "heartbeat", "n": n} for n in range(150)],
        {"prompt": Q1, "response": A1},
        {"prompt": Q1},
        {"prompt": Q1, "error": {"message": "Too busy"}},
        {"prompt": Q1, "response": {"promptFeedback": {"blockReason": "SAFETY"}}},
        {"prompt": Q1, "response": bot("", tool_calls=[CALL])},
        {"prompt": Q1, "response": "<tool_call>{}</tool_call>"},
        {"prompt": Q1, "response": ""},
        {"level": "info", "message": "The server stopped—on time."},
    ]
    found = list(read_responses(save(tmp_path, rows), with_skipped=True))
    kinds = ["skipped" if r.skipped else "failed" if r.fault else r.answer for r in found]
    assert kinds == [*["skipped"] * 150, A1, *["failed"] * 3, "skipped", "skipped", "", "skipped"]
    assert len(read(tmp_path / "log.jsonl")) == 5


@pytest.mark.parametrize(
    ("cells", "ending"),
    [
        ({"finish_reason": "FinishReason.STOP", "error": "\\N"}, (False, False)),
        ({"finish_reason": "<FinishReason.MAX_TOKENS: 2>", "error": "NULL"}, (True, False)),
        ({"finish_reason": "eosFound", "error": "{}"}, (False, False)),
        ({"finish_reason": "FinishReason.SAFETY"}, (False, True)),
        ({"finish_reason": "content_filter"}, (False, True)),
        ({"status": "503"}, (False, True)),
    ],
)
def test_endings_in_other_spellings(tmp_path, cells, ending):
    [reply] = read_responses(save_csv(tmp_path, [{"response": A1, **cells}]))
    assert (reply.truncated, bool(reply.fault)) == ending


@pytest.mark.parametrize(
    "text", ['{"title": "A tide—high", "text": "It rose and fell."}', '["a—b", "c"]', '"Go—now."']
)
def test_json_that_the_model_wrote_stays_as_it_is(tmp_path, text):
    assert read(save(tmp_path, [{"prompt": Q1, "response": text}])) == [(Q1, text)]


def test_one_reply_that_quotes_its_prompt_keeps_it(tmp_path):
    rows = [{"prompt": Q1, "response": f"{Q1} {A1}"}, {"prompt": Q2, "response": A2}]
    assert read(save(tmp_path, rows))[0] == (Q1, f"{Q1} {A1}")


@pytest.mark.parametrize(
    ("row", "names"),
    [
        ({"question": Q1, "answer": "Nine.", "run_7": A1}, ["answer", "run_7"]),
        ({"question": Q1, "pred": "B", "raw": A1}, ["pred", "raw"]),
        ({"question": Q1, "completion": "19", "said": A1}, ["said"]),
        ({"messages": [*EXAMPLES, user(Q1)], "said": A1}, ["messages", "said"]),
        ({"chosen": f"{Q1} No.", "rejected": f"{Q1} {A1}"}, ["chosen", "rejected"]),
        ({"left": CHAT[2:], "right": CHAT[:2]}, ["left", "right"]),
        ({"outputs": {"old": A2, "new": A1}}, ["outputs.old", "outputs.new"]),
    ],
)
def test_an_unsure_field_is_refused_and_the_hint_works(tmp_path, row, names):
    path = save(tmp_path, [row])
    with pytest.raises(InputError, match=f"among: {', '.join(map(repr, names))}\\. Name it"):
        read(path)
    assert [r.answer for r in read_responses(path, names[-1])] == [A1]


def test_a_column_for_each_turn_is_read_once_all_are_named(tmp_path):
    path = save_csv(tmp_path, [{"reply_1": A1, "reply_2": A2}, {"reply_1": A1}])
    with pytest.raises(InputError, match="name them all, as a,b"):
        read(path)
    assert [r.answer for r in read_responses(path, "reply_1,reply_2")] == [A1, A2, A1]


def test_a_request_on_a_row_of_its_own_gives_no_reply(tmp_path):
    request = {"type": "request", "body": {"messages": [*EXAMPLES, user(Q1)]}}
    rows = [request, {"type": "response", "body": completion(A1)}]
    assert [r.answer for r in read_responses(save(tmp_path, rows))] == [A1]


def test_the_pieces_of_a_stream_are_not_taken_for_replies(tmp_path):
    with pytest.raises(InputError, match="streamed"):
        read(save(tmp_path, [{"choices": [{"index": 0, "delta": bot("It")}]}]))


TABLE = [{"step": 1, "prompt": question, "completion": answer} for question, answer in BOTH]


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
@pytest.mark.parametrize("index", [[0, 1], ["first", "second"]])
@pytest.mark.parametrize("rows", [TABLE, LOGS["a gateway"], [{"messages": CHAT}]], ids=range(3))
def test_the_layouts_of_pandas(tmp_path, orient, index, rows):
    pandas.DataFrame(rows, index=index[: len(rows)]).to_json(tmp_path / "t.json", orient=orient)
    assert read(tmp_path / "t.json") == BOTH


def test_tables_with_no_names_or_with_a_list_a_column(tmp_path):
    pandas.DataFrame(TABLE).to_json(tmp_path / "t.json", orient="values")
    with pytest.raises(InputError, match="among: '1', '2'"):
        read(tmp_path / "t.json")
    assert read(tmp_path / "t.json", text_field="2", prompt_field="1") == BOTH
    assert read(save(tmp_path, [pandas.DataFrame(TABLE).to_dict("list")], "t.json")) == BOTH


def test_a_workbook_is_read_from_each_sheet_with_replies(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the run"])
    for name, exchange in zip(("May", "June"), BOTH, strict=True):
        sheet = book.create_sheet(name)
        for row in (["Bot responses"], [], ["Id", "Prompt", "Response"], [7, *exchange], []):
            sheet.append(row)
    book.save(tmp_path / "log.xlsx")
    assert read(recording(str(tmp_path / "log.xlsx"))) == BOTH
    assert read(tmp_path / "log.xlsx", where=["sheet=june", "id=7"]) == BOTH[1:]


def test_a_text_file_is_a_table_only_if_it_opens_as_one(tmp_path):
    table = "".join(f"{a}\t{b}\r\n" for a, b in [("prompt", "response"), *BOTH])
    (tmp_path / "t.txt").write_text(table, "utf-16", newline="")
    assert read(tmp_path / "t.txt") == BOTH
    (tmp_path / "t.txt").write_text(f"Here is the table:\n{table}")
    assert len(read(tmp_path / "t.txt")) == 1
    assert read(save(tmp_path, TABLE, "server.log")) == BOTH


def test_a_folder_of_shards(tmp_path):
    for number, row in enumerate(TABLE):
        pandas.DataFrame([row]).to_parquet(tmp_path / f"part-{number}.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert read(recording(str(tmp_path))) == BOTH
    save(tmp_path, TABLE[:1], "part-0.jsonl")
    with pytest.raises(InputError, match="may hold the same records"):
        read(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert recording(str(tmp_path)) is None


@pytest.mark.parametrize("size", [10_000_001, 90_000_000])
def test_a_huge_parquet_cell_is_refused(tmp_path, size):
    table = pyarrow.table({"response": [A1, "a" * size]})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    with pytest.raises(InputError, match="10,000,000 characters"):
        read(tmp_path / "t.parquet")
