"""`score --rows`."""

import datetime
import gzip
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from emdash_guard.analysis.rows import RowWriter
from emdash_guard.cli.app import app
from emdash_guard.errors import InputError
from tests.support.gate_runs import write_rows

ROWS = [{"prompt": f"Go {n}", "response": "Rain" + "—then sun" * n} for n in (2, 0, 1)]
GERMAN = "Das Wasser kocht, und dann schaltet sich das Gerät von selbst ab."


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(app, ["score", *map(str, arguments)], catch_exceptions=False)


def scored(source, *options, field="habits"):
    """The rows that were written, and their counts apart from them."""
    source = write_rows(Path("in.jsonl"), source) if isinstance(source, list) else source
    run(source, "--rows=out.jsonl", "--force", *options)
    rows = [json.loads(line) for line in Path("out.jsonl").read_text("utf-8").splitlines()]
    return rows, [row.pop(field) for row in rows]


def dashes(counted):
    return [one["counts"]["em_dash"] for one in counted]


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def save(name):
    import pandas

    table, path = pandas.DataFrame(ROWS), Path(name)
    path.parent.mkdir(exist_ok=True)
    {
        "in.json": lambda: path.write_text(json.dumps({"data": ROWS})),
        "columns.json": lambda: table.to_json(path),
        "in.jsonl.gz": lambda: path.write_bytes(gzip.compress(write_rows(path, ROWS).read_bytes())),
        "in.tsv": lambda: table.to_csv(path, index=False, sep="\t", encoding="utf-16"),
        "in.xlsx": lambda: table.to_excel(path, index=False),
        "in.parquet": lambda: table.to_parquet(path),
        "shards/a.jsonl": lambda: table[1:].to_csv(
            write_rows(path, ROWS[:1]).with_name("b.csv"), index=False
        ),
    }[name]()
    return path.parts[0]


@pytest.mark.parametrize(
    "name",
    ["in.json", "columns.json", "in.jsonl.gz", "in.tsv", "in.xlsx", "in.parquet", "shards/a.jsonl"],
)
def test_every_format(name):
    rows, counted = scored(save(name))
    assert (rows, dashes(counted)) == (ROWS, [2, 0, 1])


def test_plain_text_is_one_row():
    Path("essay.md").write_text("Rain—then sun.\n", "utf-8")
    rows, counted = scored("essay.md")
    assert (rows, dashes(counted)) == ([{"text": "Rain—then sun.\n"}], [1])


def test_nothing_that_the_reader_tidies_is_lost():
    Path("in.csv").write_text(
        ',grade,response\n7,NULL, Rain—sun\n8,\\N, "Fog, then—sun"\n', "utf-8"
    )
    rows, counted = scored("in.csv")
    assert dashes(counted) == [1, 1]
    assert rows == [
        {"Unnamed: 0": "7", "grade": "NULL", "response": " Rain—sun"},
        {"Unnamed: 0": "8", "grade": "\\N", "response": "Fog, then—sun"},
    ]
    given = [{"id": 2**70, "meta.lang": "en", "response": "<think>a—b</think> C\u2028d \ud83d"}]
    assert scored(given)[0] == given


def test_values_that_json_has_no_type_for():
    import pyarrow.parquet

    row = {"response": "Rain.", "blob": b"\xff", "about": {"day": datetime.date(2025, 1, 2)}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "in.parquet")
    as_json = {"blob": {"base64": "/w=="}, "about": {"day": "2025-01-02"}}
    assert scored("in.parquet")[0] == [row | as_json]


def test_a_row_without_an_answer_is_kept_and_is_no_zero():
    replies = ["Calm.", "", "<think>Hmm", "```python\nx = 1\n```", "Rainâ€”sun", GERMAN]
    given = [{"prompt": "Go", "response": reply} for reply in replies]
    given += [{"prompt": "Go", "error": "timeout"}, {"event": "restart"}]
    rows, counted = scored(given)
    assert rows == given
    assert [one["status"] for one in counted] == [
        *("answered", "empty", "reasoning only", "no prose"),
        *("garbled", "answered", "failed", "not counted"),
    ]
    assert dashes(counted) == [0, None, None, None, None, 0, None, None]
    assert [counted[at]["counts"]["opener"] for at in (0, 5)] == [0, None]
    assert [one["note"] for one in counted[5:7]] == ["it is in German", "timeout"]


def test_a_row_with_several_replies_has_each_and_their_total():
    given = [
        {"messages": turns("Hi—you", "Rain—sun")},
        {"messages": turns("Hi—you", "Rain—sun", "And?", "Fog.", "Then?", "Hail—wind—snow")},
    ]
    _, counted = scored(given)
    assert (dashes(counted), dashes(counted[1]["replies"])) == ([1, 3], [1, 0, 2])
    # The summary still counts a reply once, though two rows hold it.
    summary = run("in.jsonl", "--json", "--rows=again.jsonl").stdout
    assert summary == run("in.jsonl", "--json").stdout
    assert json.loads(summary)["groups"][0]["markers"]["em_dash"]["count"] == 3


def test_both_sides_of_a_preference_pair():
    given = [{"prompt": "Go", "chosen": "Rain, then sun.", "rejected": "Fog—then hail."}]
    [[counted]] = scored(given, "--text-field=chosen,rejected")[1:]
    found = {reply["field"]: reply["counts"]["em_dash"] for reply in counted["replies"]}
    assert found == {"chosen": 0, "rejected": 1}


def test_a_log_of_turns_keeps_its_order_and_its_other_speakers():
    a, b = ([t | {"chat_id": n} for t in turns("Hi—you", "Rain" + "—sun" * n)] for n in (1, 2))
    Path("in.json").write_text(json.dumps(given := [a[0], b[0], b[1], a[1]]))
    rows, counted = scored("in.json")
    assert (rows, dashes(counted)) == (given, [None, None, 2, 1])


def test_rows_that_where_leaves_out_are_kept():
    rows, counted = scored(ROWS, "--where=prompt=Go 1")
    assert (rows, dashes(counted)) == (ROWS, [None, None, 1])
    assert "--where" in counted[0]["note"]


def test_a_field_of_the_users_is_never_overwritten_and_the_output_can_be_read_again():
    given = [*ROWS, ROWS[0] | {"Habits": "mine"}]
    assert scored(given, field="habits_2")[0] == given
    result = run("out.jsonl", "--rows=again.jsonl", "--json")
    assert "Wrote 4 rows to again.jsonl (4 answered)" in result.stderr
    assert "'habits_3'" in result.stderr
    assert json.loads(result.stdout)["groups"][0]["markers"]["em_dash"]["count"] == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data/in.jsonl --rows=old.jsonl", "replace it with --force"),
        ("data/in.jsonl --rows=link.jsonl --force", "is what this command reads"),
        ("data --rows=data/new.jsonl", "outside that folder"),
        ("data data/in.jsonl --rows=new.jsonl", "given twice"),
        ("data --rows=new.csv", "such as new.jsonl"),
        ("data --force", "none is named"),
        ("broken.jsonl --rows=old.jsonl --force", "not valid JSON"),
    ],
)
def test_a_refusal_loses_nothing(arguments, message):
    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    Path("data").mkdir()
    Path("link.jsonl").symlink_to(write_rows(Path("data/in.jsonl"), ROWS))
    Path("broken.jsonl").write_text(write_rows(Path("old.jsonl"), ROWS).read_text() + "{")
    before = files()
    with pytest.raises(InputError, match=message):
        run(*arguments.split())
    assert files() == before


def test_a_log_that_grows_while_it_is_read_is_refused(monkeypatch):
    lines = RowWriter.lines

    def after_more_rows(*arguments):
        write_rows(Path("in.jsonl"), ROWS * 2)
        return lines(*arguments)

    monkeypatch.setattr(RowWriter, "lines", after_more_rows)
    with pytest.raises(InputError, match="changed while it was being read"):
        scored(ROWS)
    assert not Path("out.jsonl").exists()
