import random

import pytest

from tests.analysis.test_compare import answer

STEPS = [0, 173, 346, 519, 692, 865, 1038, 1211, 1384]


def checkpoints(save, rates):
    chance = random.Random(0)

    def rows(rate):
        counts = (sum(chance.random() < rate / 10 for _ in range(10)) for _ in range(60))
        return [{"prompt": f"Topic {n}", "response": answer(c)} for n, c in enumerate(counts)]

    files = [
        save(f"step-{step}.jsonl", rows(rate)) for step, rate in zip(STEPS, rates, strict=True)
    ]
    return sorted(files)  # as a shell lists them


def course(result):
    [series] = result["series"]
    return next(c for c in series["courses"] if c["overall"]["marker"] == "em_dash")


def test_nine_checkpoints_take_one_screen_and_name_the_step(save, data, printed, tmp_path):
    files = checkpoints(save, [0.2] * 4 + [2] * 5)
    result = data("compare", *files)
    assert result["stages"] == [f"step-{step}.jsonl" for step in STEPS]
    assert course(result)["since"] == "step-692.jsonl"
    assert course(result)["jumps"] == {"step-692.jsonl": "up"}
    lines = printed("compare", *files, "--html", tmp_path / "page.html").splitlines()
    assert len(lines) <= 24
    assert "rose from" in lines[0]
    assert "<polyline" in (tmp_path / "page.html").read_text("utf-8")
    assert len(printed("compare", *files, "--every-step").splitlines()) > 100


def test_a_slow_rise_that_no_step_shows_is_found(save, data):
    found = course(data("compare", *checkpoints(save, [1 + step / 6 for step in range(9)])))
    assert found["overall"]["verdict"] == "up"
    assert not found["jumps"]


def test_a_rise_that_goes_away_is_no_change_but_is_named(save, data, printed):
    files = checkpoints(save, [0.2] * 3 + [3] + [0.2] * 5)
    assert course(data("compare", *files))["since"] is None
    assert "up at step-519.jsonl" in printed("compare", *files, columns=140)


@pytest.mark.parametrize("stages", [2, 5])
def test_one_prompt_is_too_little_evidence_and_not_a_clean_result(save, printed, stages):
    files = [
        save(f"step-{n}.jsonl", [{"prompt": "One", "response": answer(n)} for _ in range(30)])
        for n in range(stages)
    ]
    assert printed("compare", *files).startswith("Too little evidence")
