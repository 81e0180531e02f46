"""The stylometry study's figures, from its raw text."""

import re

import pytest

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


def command(groups, *more):
    file = study_file("stylometry_base_vs_instruct.json")
    return "compare", file, "--by=model", f"--groups={groups}", "--counting=literal", *more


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
