"""`compare` on the stylometry study's raw text, and on a small file that is laid out like it."""

import json
import random
import re
from statistics import mean

import pytest
from scipy.stats import mannwhitneyu

from tests.support.study_data import study_file

PUBLISHED = {
    "gemma3-27b-base,gemma3:27b": {
        "dash": "0.25 6.40 7.4e-12 0.689",
        "semicolon": "0.00 1.98 1.8e-06 0.380",
        "heading": "0.00 4.95 3.2e-20 1.000",
    },
    "llama3-8b-base,llama3:latest": {
        "dash": "1.26 0.00 4.9e-04 -0.220",
        "semicolon": "2.25 0.29 1.4e-03 -0.237",
    },
}


def command(groups, *more, file=None):
    file = file or study_file("stylometry_base_vs_instruct.json")
    return "compare", file, "--by=model", f"--groups={groups}", "--counting=literal", *more


def small_study():
    """A base model continues a text and a chat model is asked for it. A third answers nothing."""
    chance = random.Random(0)
    for model, wording, most_dashes in (("base", "", 1), ("chat", "Write: ", 6), ("mute", "", 0)):
        for lang, topic, prompts in (("en", "On the sea,", 10), ("ja", "海について", 5)):
            for number in [*range(prompts)] * 3:
                text = "a—b " * chance.randint(0, most_dashes) + "word " * chance.randint(20, 60)
                yield {
                    "model": model,
                    "lang": lang,
                    "prompt_idx": number,
                    "prompt": f"{wording if lang == 'en' else ''}{topic} {number}",
                    "text": text if most_dashes else "",
                }


@pytest.fixture
def small(tmp_path):
    (tmp_path / "study.json").write_text(json.dumps({"results": list(small_study())}))
    return tmp_path / "study.json"


def test_the_table_agrees_with_scipy_in_json_and_in_the_terminal(small, data, printed):
    english = [row for row in small_study() if row["lang"] == "en"]
    a, b = (
        [
            1000 * r["text"].count("—") / len(r["text"].split())
            for r in english
            if r["model"] == model
        ]
        for model in ("base", "chat")
    )
    u, p = mannwhitneyu(b, a)
    effect = 2 * u / (len(a) * len(b)) - 1

    arguments = command("base,chat", "--where=lang=en", file=small)
    result = data(*arguments)
    [row] = [row for row in result["comparisons"] if row["marker"] == "dash"]
    figures = row["rate_a"]["value"], row["rate_b"]["value"], row["mannwhitney_p"]
    assert (*figures, row["rank_biserial"]) == pytest.approx((mean(a), mean(b), p, effect))
    assert row["cause"] == "confounded"
    [contrast] = result["contrasts"]
    assert (contrast["pair_field"], contrast["confounds"]) == ("prompt_idx", ["wording"])

    for columns in (80, 120):
        text = re.sub(r"\[.*?\]", "", printed(*arguments, columns=columns))
        [line] = [line.split() for line in text.splitlines() if line.split()[:1] == ["dash"]]
        assert (
            " ".join(line[1:3] + line[4:6]) == f"{mean(a):.2f} {mean(b):.2f} {p:.1e} {effect:.3f}"
        )


def test_each_language_has_its_own_unit_and_its_own_count_of_prompts(small, data):
    english, japanese = data(*command("base,chat", file=small))["contrasts"]
    assert (english["language"], english["per"], english["least_p"]) == ("en", "words", 1 / 512)
    assert (japanese["language"], japanese["per"], japanese["prompts"]) == ("ja", "chars", 5)
    assert japanese["b"]["other_script"] == japanese["b"]["answered"] == 15
    assert any("Too few prompts" in note for note in japanese["notes"])


def test_a_stage_with_only_empty_answers_is_no_evidence(small, data):
    result = data(*command("base,chat,mute", "--where=lang=en", file=small))
    assert [contrast["b"]["empty"] for contrast in result["contrasts"]] == [0, 30]
    assert {row["verdict"] for row in result["comparisons"] if row["contrast"]} == {"no_evidence"}


@pytest.mark.parametrize("groups", PUBLISHED)
def test_json_reproduces_the_published_table(data, groups):
    result = data(*command(groups, "--where=lang=en"))
    rows = {row["marker"]: row for row in result["comparisons"]}
    for marker, figures in PUBLISHED[groups].items():
        row = rows[marker]
        assert f"{row['a']},{row['b']}" == groups
        assert figures == (
            f"{row['rate_a']['value']:.2f} {row['rate_b']['value']:.2f} "
            f"{row['mannwhitney_p']:.1e} {row['rank_biserial']:.3f}"
        )
        assert row["cause"] == "confounded"
    [contrast] = result["contrasts"]
    assert (contrast["pair_field"], contrast["confounds"]) == ("prompt_idx", ["wording"])


@pytest.mark.parametrize(("groups", "columns"), list(zip(PUBLISHED, (80, 120), strict=True)))
def test_the_terminal_reproduces_it(printed, groups, columns):
    text = printed(*command(groups, "--where=lang=en"), columns=columns)
    lines = [line.split() for line in re.sub(r"\[.*?\]", "", text).splitlines()]
    for marker, figures in PUBLISHED[groups].items():
        [line] = [line for line in lines if line[:1] == [marker]]
        assert [*line[1:3], *line[4:6]] == figures.split()


def test_japanese_stays_apart_and_five_prompts_are_too_few(data):
    result = data(*command("llama3-8b-base,llama3:latest"))
    english, japanese = result["contrasts"]
    assert (english["language"], english["per"], english["least_p"]) == ("en", "words", 1 / 512)
    assert (japanese["language"], japanese["per"], japanese["b"]["answered"]) == ("ja", "chars", 25)
    assert japanese["b"]["other_script"] > 20
    assert any("Too few prompts" in note for note in japanese["notes"])


def test_empty_answers_are_reported(data):
    groups = "qwen3-8b-base,qwen3-nothink:latest,huihui_ai/qwen3.5-abliterated:27b"
    result = data(*command(groups, "--where=lang=en"))
    assert [contrast["b"]["empty"] for contrast in result["contrasts"]] == [34, 50]
    assert {row["verdict"] for row in result["comparisons"] if row["contrast"]} == {"no_evidence"}
