import csv
import datetime
import json
import random
import sys

import pyarrow.parquet
import pytest

from emdash_guard.errors import InputError

PAIRS = [(f"Good—very good{' indeed' * n}", f"Plain{' enough' * n}") for n in range(8)]
EARLIER = "An earlier—dashed—turn"


def messages(text):
    said = [("user", "Hi—there"), ("assistant", EARLIER), ("user", "More"), ("assistant", text)]
    return [{"role": role, "content": content} for role, content in said]


FORMS = {
    "string": lambda text: text,
    "reasoning": lambda text: f"<think>Hm—well</think>{text}",
    "messages": messages,
    "message": lambda text: messages(text)[-1],
    "parts": lambda text: messages([{"type": "text", "text": text}]),
    "sharegpt": lambda text: [{"from": "human", "value": "A—b"}, {"from": "gpt", "value": text}],
    "json cell": lambda text: json.dumps(messages(text)),
    "pandas cell": lambda text: str(messages(text)).replace("}, {", "}\n {"),
    "transcript": lambda t: f"\n\nHuman: A—b\n\nAssistant: {EARLIER}\n\nHuman: c\n\nAssistant: {t}",
    "one line": lambda text: f"Human: A—b Assistant: {text}",
    "chatml": lambda t: f"<|im_start|>user\nA—b<|im_end|>\n<|im_start|>assistant\n{t}<|im_end|>",
}


def rows(form=str):
    return [{"chosen": form(chosen), "rejected": form(rejected)} for chosen, rejected in PAIRS]


def check_pairs(result):
    [group] = result["groups"]
    found = group["markers"]["em_dash"]
    assert (group["counted"], group["mean_size"]) == (8, {"chosen": 6.5, "rejected": 4.5})
    assert (found["chosen"]["count"], found["rejected"]["count"]) == (8, 0)
    assert (found["wilcoxon_p"], found["verdict"]) == (2 / 256, "chosen")
    assert found["corrected_p"] == 3 * found["wilcoxon_p"]  # With dash and any_dash.


@pytest.mark.parametrize("form", FORMS)
def test_only_the_final_assistant_turn_counts(save, data, form):
    check_pairs(data("audit", save("p.jsonl", rows(FORMS[form]))))


def test_a_dialogue_inside_the_final_turn_is_part_of_it(save, data):
    text = FORMS["transcript"]("A script—for you\n\nUser: a—b\nAssistant: c—d")
    [group] = data("audit", save("p.jsonl", [{"chosen": text, "rejected": "No"}]))["groups"]
    assert group["markers"]["em_dash"]["chosen"]["count"] == 3


@pytest.mark.parametrize("stated", [{}, {"prompt": "A note—a short one—on tides:"}])
def test_a_prompt_at_the_start_of_both_sides_is_not_counted(save, data, stated):
    pairs = rows(lambda text: f"A note—a short one—on tides: {text}")
    check_pairs(data("audit", save("p.jsonl", [pair | stated for pair in pairs])))


def test_csv_json_and_parquet(tmp_path, data):
    with (tmp_path / "p.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["Export"], ["Chosen", "Rejected"], *PAIRS])
    (tmp_path / "p.json").write_text(json.dumps({"data": rows(messages)}))
    dated = [row | {"day": datetime.date(2025, 1, 2)} for row in rows(messages)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(dated), tmp_path / "p.parquet")
    for name in ("p.csv", "p.json", "p.parquet"):
        check_pairs(data("audit", tmp_path / name))
    check_pairs(data("audit", tmp_path / "p.parquet", "--where=day=2025-01-02"))


def test_a_folder_of_shards(save, data):
    folder = save("set/a.jsonl", rows()[:3]).parent
    save("set/more/b.jsonl", rows()[3:])
    save("set/dataset_info.json", [{"features": {}}])
    save("set/.cache/c.jsonl", rows())
    check_pairs(data("audit", folder))


def test_a_split_is_streamed_by_the_datasets_library(save, data, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    folder = save("set/train.jsonl", rows(messages) * 2).parent
    save("set/test.jsonl", rows(messages)[:1])
    check_pairs(data("audit", folder, "--split=train", "--limit=8"))
    with pytest.raises(InputError, match="one of: train, test"):
        data("audit", folder, "--split=dev")


def test_a_missing_library_gives_the_install_command(save, data, monkeypatch):
    file = save("p.parquet", [])
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        data("audit", file)
    for library in ("pyarrow", "datasets"):
        monkeypatch.setitem(sys.modules, library, None)
    for source in (file, "some-owner/some-pairs"):
        with pytest.raises(InputError, match=r"pip install 'emdash-guard\[data\]'"):
            data("audit", source)


def test_top_contributors_are_on_the_side_that_has_more(save, data, printed):
    pairs = [{"chosen": "None here", "rejected": "a—b " * n + "[/b]\x1b"} for n in (1, 5, 2)]
    file = save("p.jsonl", pairs)
    top = data("audit", file, "--top=2")["groups"][0]["markers"]["em_dash"]["top"]
    assert [(each["where"], each["counts"]["rejected"]) for each in top] == [
        (f"{file}:2", 5),
        (f"{file}:3", 2),
    ]
    assert "a—b [/b]\\x1b" in printed("audit", file)


def test_length_alone_is_not_a_preference(save, data):
    chance = random.Random(0)

    def text(words):
        return " ".join("a;" if chance.random() < 0.004 else "a" for _ in range(words))

    pairs = [{"chosen": text(100), "rejected": text(10)} for _ in range(1000)]
    found = data("audit", save("p.jsonl", pairs))["groups"][0]["markers"]["semicolon"]
    assert found["corrected_p"] < 1e-6
    assert found["verdict"] == "ranks_only"


def test_a_pair_with_an_empty_side_is_reported(save, data, printed):
    broken = [{"chosen": "a—b", "rejected": side} for side in (None, [], messages("")[:-1])]
    result = data("audit", save("p.jsonl", [*rows(), *broken, {"chosen": "a—b"}]))
    check_pairs(result)
    assert result["groups"][0]["empty"] == 4
    assert "No evidence" in printed("audit", save("none.jsonl", broken))


def test_sft_data_counts_every_assistant_turn(save, data, printed):
    file = save("sft.jsonl", [{"messages": messages("Last—one"), "source": s} for s in "aab"])
    result = data("audit", file, "--by=source")
    counts = {g["name"]: g["markers"]["em_dash"]["response"]["count"] for g in result["groups"]}
    assert (result["kind"], counts) == ("sft", {"a": 6, "b": 3})
    assert "Contributing most to em_dash" in printed("audit", file)


@pytest.mark.parametrize(
    ("records", "arguments", "message"),
    [
        ([{"chosen": "a", "worse": "b"}], [], "not the other side"),
        ([{"good": "a", "bad": "b"}], [], "--chosen and --rejected"),
        (
            [{"chosen": '[{"role": "assistant", "con', "rejected": "b"}],
            [],
            "like a list of messages",
        ),
        ([{"chosen": 1, "rejected": 0}], [], "holds a label"),
        ([], [], "no responses"),
        (rows(), ["--by=source"], "no record has a value"),
        (rows(), ["--split=train"], "for a hub data set"),
    ],
)
def test_slips_are_named(save, data, records, arguments, message):
    with pytest.raises(InputError, match=message):
        data("audit", save("p.jsonl", records), *arguments)
