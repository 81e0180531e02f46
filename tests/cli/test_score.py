import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.errors import InputError
from emdash_guard.markers.built_in import BUILT_IN
from tests.support.study_data import RECORDED, recorded_rows, study_file

ROWS = [
    {"model": "a", "response": "We delve—deep"},
    {"model": "a", "response": "<think>Hmm—"},
    {"model": "a", "response": None},
    {"Model": " A", "response": "No mark"},
    {"model": "[/b]\x1b[2J猫", "response": "aâ€”b"},
    {"response": ""},
]


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "r.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    return path


def run(*arguments):
    return CliRunner().invoke(app, ["score", *map(str, arguments)], catch_exceptions=False)


def groups(*arguments):
    return {g["name"]: g for g in json.loads(run(*arguments, "--json").stdout)["groups"]}


def test_json(file):
    found = groups(file, "--by=model", "--words=delve,mark", "--pattern=e{2}")
    group = found["a"]
    sizes = [group[key] for key in ("responses", "answered", "empty", "reasoning_only", "chars")]
    assert sizes == [4, 2, 1, 1, 20]
    assert list(group["markers"]) == [*BUILT_IN, "words:delve,mark", "pattern:e{2}"]
    em_dash = group["markers"]["em_dash"]
    assert (em_dash["count"], em_dash["share"]) == (1, 0.5)
    assert em_dash["rate"] == {"chars": 50, "words": 200}
    assert group["markers"]["words:delve,mark"]["count"] == 2
    assert found["(none)"]["markers"]["em_dash"]["rate"]["chars"] is None


def test_table_and_warnings(file):
    result = run(file, "--by=model")
    assert "4 responses (2 answered, 1 empty, 1 reasoning only), 20 chars, 5 words" in result.stdout
    assert "em_dash 1 50.000 200.000 50.0%" in " ".join(result.stdout.split())
    assert "[/b]\\x1b[2J猫" in result.stdout
    assert "1 of 1 answers look garbled" in result.stderr
    assert "(none): no response has an answer" in result.stderr


def test_rows_with_no_reply_are_reported_apart(tmp_path):
    rows = [{"event": "start"}, {"prompt": "p", "response": "a—b"}, {"prompt": "q", "error": "x"}]
    (tmp_path / "r.jsonl").write_text("\n".join(map(json.dumps, rows)))
    [group] = groups(tmp_path / "r.jsonl").values()
    assert [group[key] for key in ("responses", "answered", "failed", "skipped")] == [2, 1, 1, 1]
    assert "Left out 1 row with no reply" in run(tmp_path / "r.jsonl").stderr


def test_an_english_only_marker_names_the_other_language(file, tmp_path):
    german = tmp_path / "de.txt"
    german.write_text("Gute Frage! Die Fähre legt um neun Uhr ab und ist am Mittag wieder zurück.")
    result = run(german)
    assert "1 of 1 answer is in German" in result.stderr
    assert "work only in English" in result.stderr
    assert "opener *" in result.stdout
    assert "em_dash *" not in result.stdout
    assert groups(german)["de.txt"]["other_languages"] == {"German": 1}
    assert "only in English" not in run(file).output


def test_files_of_one_name_stay_apart(file, tmp_path):
    other = tmp_path / "new" / file.name
    other.parent.mkdir()
    other.write_text('"a"')
    assert list(groups(file, other)) == [str(file), str(other)]
    with pytest.raises(InputError, match="given twice"):
        run(file, file)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--by=modle", "no record has the field 'modle' of --by. Did you mean 'model'"),
        ("--where=modle=a", "no record has the field 'modle' of --where. Did you mean 'model'"),
        ("--where=model=aa", "no record has model=aa. Did you mean 'a'"),
        ("--where=model", "FIELD=VALUE"),
        ("--text-field=respons", "no field 'respons'. Did you mean 'response'"),
        ("--pattern=(", "not valid"),
        ("absent.csv", "no such file"),
    ],
)
def test_refused(file, option, message):
    with pytest.raises(InputError, match=message):
        run(file, option)


def test_ascii_terminal_and_light_imports(file):
    program = (
        "import atexit, sys; from emdash_guard.cli.app import main;"
        "heavy = {'torch', 'transformers', 'fugashi', 'scipy'};"
        "atexit.register(lambda: print(heavy & set(sys.modules)));"
        "main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, "score", file, "--by=model"],
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "\\u732b" in result.stdout
    assert result.stdout.endswith("set()\n")


def test_harmony_answers_are_counted_without_their_reasoning(tmp_path):
    analysis = "<|channel|>analysis<|message|>Be brief—very—brief."
    final = "<|end|><|start|>assistant<|channel|>final<|message|>"
    texts = [
        f"{analysis}{final}船は九時に出ます—定刻です。<|return|>",
        "analysisBe brief—very brief.assistantfinal船は昼に戻ります—たぶん。",
        analysis,
    ]
    path = tmp_path / "r.jsonl"
    path.write_text("\n".join(json.dumps({"Question": "船は？", "ModelAnswer": t}) for t in texts))
    [group] = groups(path).values()
    assert (group["responses"], group["reasoning_only"]) == (3, 1)
    assert group["markers"]["em_dash"]["count"] == 2


def test_the_rate_of_a_real_model():
    name = "smollm3-3b_instructions.jsonl"
    texts = [row["response"] for row in recorded_rows(name)]
    [group] = groups(RECORDED / name).values()
    assert group["responses"] == len(texts)
    # These answers have no code or URLs, so prose counting leaves out almost nothing.
    rate = 1000 * "".join(texts).count("—") / sum(map(len, texts))
    assert group["markers"]["em_dash"]["rate"]["chars"] == pytest.approx(rate, rel=0.005)


def test_groups_within_one_language_and_the_mean_of_rates(tmp_path):
    rows = [
        ("base", "en", "One—two three"),
        ("base", "en", "One two three four five six seven eight"),
        ("base", "en", ""),
        ("sft", "en", "Pages 1–2 of three"),
        ("sft", "ja", "猫が—好き。"),
    ]
    results = [dict(zip(("stage", "lang", "text"), row, strict=True)) for row in rows]
    path = tmp_path / "r.json"
    path.write_text(json.dumps({"stages": ["base", "sft"], "results": results}))
    [whole] = groups(path).values()
    assert (whole["responses"], whole["empty"]) == (5, 1)

    english = groups(path, "--by=stage", "--where=lang=en", "--counting=literal")
    dashes = [group["markers"]["dash"] for group in english.values()]
    assert [dash["count"] for dash in dashes] == [1, 1]
    assert [dash["rate"]["words"] for dash in dashes] == [100, 250]
    assert [dash["mean_rate"]["words"] for dash in dashes] == [250, 250]

    japanese = groups(path, "--by=stage", "--where=lang=ja", "--per=morphemes")
    assert {name: group["morphemes"] for name, group in japanese.items()} == {"sft": 5}


def test_gpt_oss_answers_are_counted_without_their_reasoning():
    [group] = groups(study_file("shaberi_ja_gpt-oss-20b_harmony.jsonl")).values()
    assert (group["responses"], group["reasoning_only"]) == (60, 3)
    assert group["markers"]["em_dash"]["count"] == 13


def test_gpt_5_mini_rate():
    [group] = groups(study_file("slopscore_gpt-5-mini.json")).values()
    assert group["responses"] == 300
    assert round(group["markers"]["em_dash"]["rate"]["chars"], 3) == 1.518


def test_tulu_stages():
    found = groups(
        study_file("stylometry_tulu3_base_sft_dpo.json"), "--by=stage", "--where=lang=en"
    )
    assert [group["markers"]["em_dash"]["count"] for group in found.values()] == [10, 1, 13]


def test_the_stylometry_studys_figures():
    path = study_file("stylometry_base_vs_instruct.json")
    [whole] = groups(path).values()
    assert (whole["responses"], whole["empty"]) == (525, 115)

    english = groups(path, "--by=model", "--where=lang=en", "--counting=literal")
    published = {
        "gemma3-27b-base": {"dash": 0.25, "semicolon": 0, "heading": 0},
        "gemma3:27b": {"dash": 6.40, "semicolon": 1.98, "heading": 4.95},
        "llama3-8b-base": {"dash": 1.26, "semicolon": 2.25},
        "llama3:latest": {"dash": 0, "semicolon": 0.29},
    }
    for model, means in published.items():
        markers = english[model]["markers"]
        assert {name: round(markers[name]["mean_rate"]["words"], 2) for name in means} == means

    japanese = groups(
        path, "--by=model", "--where=lang=ja", "--counting=literal", "--per=morphemes"
    )
    assert japanese["qwen3-nothink:latest"]["morphemes"] == 874


def test_only_markers_that_were_seen_or_asked_for_have_a_row(tmp_path):
    (tmp_path / "a.txt").write_text("Experts say that the tide is late.")
    lines = run(tmp_path / "a.txt", "--words=ebb").stdout.splitlines()
    rows = [line.split()[0] for line in lines if line.rstrip().endswith("%")]
    assert rows == ["em_dash", "vague_attribution", "words:ebb"]
    text = " ".join(" ".join(lines).split())
    assert "Not seen: en_dash, dash," in text
    assert 'vague_attribution is a claim with no named source, such as "Experts say".' in text
