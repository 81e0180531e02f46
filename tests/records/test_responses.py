import json

import pytest

from emdash_guard.errors import InputError
from emdash_guard.records import json_formats
from emdash_guard.records.formats import read_records
from emdash_guard.records.responses import read_responses

ROWS = [{"prompt": "p", "response": 'a—b, "c"\nd'}, {"prompt": "q", "response": None}]
LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS)
CELL = '"a—b, ""c""\nd"'


def read(tmp_path, name, text, **options):
    (tmp_path / name).write_bytes(text.encode())
    return list(read_responses(tmp_path / name, **options))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("r.json", LINES),
        ("r.json", json.dumps(ROWS, indent=2)),
        ("r.json", json.dumps({"n": float("nan"), "log": [{"t": 1}], "gpt-4.1": {"rows": ROWS}})),
        ("r.csv", f"prompt,response\np,{CELL}\nq,\n"),
        ("r.CSV", f"sep=;\r\n Prompt ; RESPONSE;\r\np;{CELL};\r\n;;\r\nq;;\r\n"),
        ("r.csv", f"Results, May\n\nprompt,response\np, {CELL}\nq\n"),
        ("r.csv", f"```csv\nprompt,response\np,{CELL}\nq,\n```\n"),
        ("r.tsv", f"prompt\tresponse\np\t{CELL}\nq\t\n"),
    ],
    ids=range(9),
)
def test_formats_agree(tmp_path, name, text):
    found = [(r.prompt, r.answer) for r in read(tmp_path, name, text)]
    assert found == [("p", 'a—b, "c"\nd'), ("q", "")]


@pytest.mark.parametrize(
    "title", ["Chat log, week 52\n\n", "Exported:,May,\n", "Bot responses\n", "Model output\n"]
)
@pytest.mark.parametrize(
    "table",
    [
        "Ticket;User Message;Assistant Reply\n7;p;Yes, a good answer\n",
        'Kind,Model Answer\ntext,"Yes, a good answer"\n',
        'Response Text,Ticket\n"Yes, a good answer",7\n',
        'response\n"Yes, a good answer"\n',
    ],
    ids=range(4),
)
def test_a_header_of_spaced_names_is_told_from_a_title(tmp_path, title, table):
    assert [r.answer for r in read(tmp_path, "r.csv", title + table)] == ["Yes, a good answer"]


USER, ASSISTANT = {"role": "user", "content": "p"}, {"role": "assistant", "content": "a"}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": [USER, ASSISTANT]}, ("p", "a", "")),
        ({"messages": [USER]}, ("p", "", "")),
        ({"choices": [{"message": {**ASSISTANT, "reasoning_content": "r"}}]}, (None, "a", "r")),
        ({"content": [{"type": "thinking"}, {"type": "text", "text": "a"}]}, (None, "a", "")),
        ({"response": "<think>r</think>a", "answer": "gold", "tags": ["x"]}, (None, "a", "r")),
        ({"response": None, "reasoning": "r"}, (None, "", "r")),
        ({"prompt": "6 x 7?", "output": "42"}, ("6 x 7?", "42", "")),
    ],
)
@pytest.mark.parametrize("name", ["r.jsonl", "r.json"])
def test_shapes_of_record(tmp_path, name, record, expected):
    [response] = read(tmp_path, name, json.dumps(record))
    assert (response.prompt, response.answer, response.reasoning) == expected


def test_plain_file_and_run_folder(tmp_path):
    assert [r.answer for r in read(tmp_path, "r.md", "# a\n\nb")] == ["# a\n\nb"]
    with pytest.raises(InputError, match="this folder has no"):
        list(read_responses(tmp_path))
    (tmp_path / "responses.jsonl").write_text(LINES)
    assert [r.prompt for r in read_responses(tmp_path)] == ["p", "q"]


def test_one_column_keeps_its_empty_answers(tmp_path):
    assert [r.answer for r in read(tmp_path, "r.csv", 'text\na; b\n""\n\n')] == ["a; b", ""]


def test_where(tmp_path):
    rows = [{"text": f"t{n}", "m": {"n": n}, "odd": n % 2 == 1, "tags": ["EN"]} for n in range(4)]
    where = [("m.n", "1"), ("m.n", "2"), ("m.n", "3"), ("odd", "True"), ("tags", "en")]
    assert [r.answer for r in read(tmp_path, "r.json", json.dumps(rows), where=where)] == [
        "t1",
        "t3",
    ]


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_json_is_the_same_however_it_is_cut(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(json_formats, "_CHUNK", chunk)
    rows = [{"text": "—😀" * n, "x": -1.5e-7 * n} for n in range(20)]
    (tmp_path / "r.json").write_text(json.dumps({"n": 12345.678e9, "rows": rows}, indent=1))
    records = list(read_records(tmp_path / "r.json"))
    assert [record.fields for record in records] == rows
    assert [record.line for record in records] == list(range(4, 84, 4))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r.jsonl", "", "no responses"),
        ("r.json", "[]", "no responses"),
        ("r.csv", "", "no responses"),
        ("r.jsonl", LINES + '{"response": "cut', ":3: not valid JSON"),
        ("r.jsonl", '{"output": 42}', "cannot tell which field"),
        ("r.jsonl", "[" * 100_000, "nested too deeply"),
        ("r.json", '{"a":' * 100_000, "nested too deeply"),
        ("r.json", '[\n{"text": "a"},\n{"text" 1}]', ":3: not valid JSON"),
        ("r.json", '[{"text": "a"}', "ends too soon"),
        ("r.json", "// note\n[]", "at '// note'"),
        ("r.json", "[1]", "expected a JSON object"),
        ("r.json", json.dumps({"a": ROWS, "b": {"c": ROWS}}), r"2 lists .*'a', 'b\.c'"),
        ("r.jsonl", '{"answer": "a", "output": "b"}', "'answer', 'output'.*--text-field"),
        ("r.jsonl", '{"response": {"x": "a", "y": "b"}}', r"'response\.x', 'response\.y'"),
        ("r.csv", 'id,text\n1,"a\nb"\n2,"open\n3,c', ":4: .*Close each quoted cell"),
        ("r.csv", "id,text\n1,a, b", ":2: this row has 3 cells"),
        ("r.csv", "Log, May\nid,who,said\n1,a,b", ":2: .*If line 1 is a title"),
        ("r.csv", "text,Text\na,b", "two columns"),
        ("r.xlsx", "", "cannot be read as an Excel workbook"),
        ("r.docx", "", "cannot read this kind"),
    ],
    ids=lambda value: value[:16],
)
def test_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, text)


@pytest.mark.parametrize("name", ["r.jsonl", "r.json", "r.csv", "r.txt"])
def test_a_huge_record_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="10,000,000 characters"):
        read(tmp_path, name, '"' + "a" * 10_100_000 + '"')
