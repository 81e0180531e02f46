import random

import pytest

from emdash_guard.analysis.compare.counts import script
from emdash_guard.errors import InputError
from emdash_guard.gate.run_folder import response_row
from emdash_guard.model.request import Request, Response, Sampling
from emdash_guard.records.prompts import Message

SAMPLED = Sampling(temperature=0.7)


def answer(dashes, words=40):
    return "one—two " * dashes + "word " * (words - 2 * dashes)


def plain_rows(dashes, prompts=range(10), wording="Topic", **fields):
    return [{"prompt": f"{wording} {n}", "response": answer(dashes), **fields} for n in prompts]


def run_rows(dashes, form="chat", sampling=SAMPLED, instruction="", system=None):
    before = (Message("system", system),) if system else ()
    return [
        response_row(
            Request((*before, Message("user", f"Topic {n}{instruction}")), form, sampling),
            Response(answer(dashes)),
        )
        for n in range(10)
    ]


def em_dashes(result):
    return [row for row in result["comparisons"] if row["marker"] == "em_dash"]


@pytest.fixture
def runs(save, data):
    def runs(*stages):
        files = [save(f"run{n}/responses.jsonl", rows) for n, rows in enumerate(stages)]
        return data("compare", *(file.parent for file in files))

    return runs


def test_each_stage_meets_the_next(save, data, printed):
    files = [save(f"{name}.jsonl", plain_rows(n)) for name, n in (("a", 2), ("b", 0), ("c", 4))]
    rows = em_dashes(data("compare", *files))
    assert [(r["a"], r["b"], r["verdict"], r["cause"]) for r in rows] == [
        ("a.jsonl", "b.jsonl", "down", "weights"),
        ("b.jsonl", "c.jsonl", "up", "weights"),
    ]
    assert [row["corrected_p"] for row in rows] == [2 / 512] * 2
    assert [row["ratio"]["value"] for row in rows] == [0, None]
    assert "em_dash 50.00 0.00 DOWN 100.00 UP" in " ".join(printed("compare", *files).split())


def test_many_samples_of_few_prompts_decide_nothing(runs):
    result = runs(plain_rows(0, range(3)) * 30, plain_rows(3, range(3)) * 30)
    [row] = em_dashes(result)
    assert row["mannwhitney_p"] < 1e-20
    assert (row["direction"], row["verdict"]) == ("up", "too_few_prompts")


@pytest.mark.parametrize(
    ("raw", "chat", "cause"), [(0, 3, "format"), (3, 3, "weights"), (2, 5, "both")]
)
def test_the_raw_control_tells_format_from_weights(runs, raw, chat, cause):
    result = runs(run_rows(0, "raw"), run_rows(raw, "raw") + run_rows(chat))
    rows = em_dashes(result)
    assert [row["role"] for row in rows] == ["step", "raw_control", "format_control"]
    assert (rows[0]["verdict"], rows[0]["cause"]) == ("up", cause)


@pytest.mark.parametrize(
    ("other", "confound"),
    [
        ({"form": "raw"}, "format"),
        ({"sampling": Sampling()}, "decoding"),
        ({"system": "Be brief."}, "system"),
        ({"instruction": "\n\nNo dashes."}, "instruction"),
    ],
)
def test_settings_are_never_pooled_and_a_confound_is_named(runs, other, confound):
    same_model = runs(run_rows(3) + run_rows(0, **other), run_rows(3) + run_rows(0, **other) * 5)
    assert [row["direction"] for row in em_dashes(same_model)] == ["same", "same"]

    confounded = runs(run_rows(0, **other), run_rows(3))
    assert confounded["contrasts"][0]["confounds"] == [confound]
    assert em_dashes(confounded)[0]["cause"] == "confounded"


def test_a_setting_on_one_side_only_is_named_and_left_out(runs):
    result = runs(run_rows(3), run_rows(3) + run_rows(0, instruction="\n\nNo dashes."))
    assert [row["direction"] for row in em_dashes(result)] == ["same"]
    assert "10 responses of run1" in result["notes"][0]
    assert "No dashes." in result["notes"][0]


def test_a_plain_file_meets_only_the_uninstructed_part_of_a_run(runs):
    result = runs(plain_rows(3), run_rows(3) + run_rows(0, instruction="\n\nNo dashes."))
    assert [row["direction"] for row in em_dashes(result)] == ["same"]
    assert "Only one side records its format, decoding" in result["contrasts"][0]["notes"][0]


def test_prompts_on_one_side_only_do_not_move_the_rate(runs):
    result = runs(plain_rows(1), plain_rows(1) + plain_rows(9, range(10, 30)))
    assert em_dashes(result)[0]["ratio"]["value"] == pytest.approx(1)
    assert result["contrasts"][0]["b"]["unshared"] == 20


def test_a_broad_category_does_not_pair_prompts_unless_asked(save, data):
    a = save("a.jsonl", plain_rows(0, category="news"))
    b = save("b.jsonl", plain_rows(2, wording="Other", category="news"))
    [contrast] = data("compare", a, b)["contrasts"]
    assert (contrast["pairing"], contrast["confounds"]) == ("none", ["prompts"])
    [contrast] = data("compare", a, b, "--pair-by=category")["contrasts"]
    assert (contrast["pairing"], contrast["prompts"]) == ("field", 1)


def test_the_order_of_rows_changes_nothing(runs):
    chance = random.Random(0)
    a, b = (
        [{"prompt": f"{name} {n}", "response": answer(chance.randrange(4))} for n in range(20)]
        for name in "ab"
    )
    forward, backward = (em_dashes(runs(a[::step], b[::step]))[0] for step in (1, -1))
    assert forward["corrected_p"] == backward["corrected_p"]


def test_a_reply_in_another_language_stays_with_its_prompt(runs):
    rows = plain_rows(1, wording="話題について") + plain_rows(1)
    result = runs(rows, plain_rows(1, wording="話題について") + plain_rows(1, lang="EN"))
    found = [
        (c["language"], c["a"]["answered"], c["a"]["other_script"]) for c in result["contrasts"]
    ]
    assert found == [("ja", 10, 10), ("en", 10, 0)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("What does ありがとう mean in a shop, and when is it said?", "latin"),
        ("Pythonでquick sortを書いて\n```\n" + "for x in y " * 30, "ja"),
        ("请写一篇短文", "zh"),
        ("Напиши эссе", "cyrillic"),
        ("2 + 2", "unknown"),
    ],
)
def test_script(text, expected):
    assert script(text) == expected


def test_what_cannot_be_counted_is_reported(runs):
    nothing = ["", None, "<think>Hm—", "```\ncode\n```"]
    result = runs(
        plain_rows(1), plain_rows(1) + [{"prompt": "Topic 0", "response": r} for r in nothing]
    )
    side = result["contrasts"][0]["b"]
    assert [side[key] for key in ("answered", "empty", "reasoning_only", "no_prose")] == [
        10,
        2,
        1,
        1,
    ]


OPENER = "Great question! The kettle boils and then it switches off—quietly."
PLAIN = "The kettle boils and then it switches off—quietly."
GERMAN = "Tolle Frage! Das Wasser kocht, und dann schaltet sich das Gerät von selbst ab."


def saying(*texts, wording="Topic", **fields):
    return [
        {"prompt": f"{wording} {n}", "response": texts[n % len(texts)], **fields} for n in range(24)
    ]


def row_of(result, marker):
    return next(row for row in result["comparisons"] if row["marker"] == marker)


def test_a_change_of_language_is_no_fall_in_an_english_only_marker(save, data, printed):
    files = save("a.jsonl", saying(OPENER)), save("b.jsonl", saying(GERMAN, "Gerne!"))
    result = data("compare", *files)
    row = row_of(result, "opener")
    assert (row["verdict"], row["rate_b"], row["ratio"]) == ("no_evidence", None, None)
    assert row_of(result, "em_dash")["verdict"] == "down"
    text = " ".join(printed("compare", *files).split())
    assert "24 of 24 responses of b.jsonl are in German" in text
    assert "Could not be compared on these answers: stock_words," in text


@pytest.mark.parametrize("wording", ["Topic", "Another topic"])
@pytest.mark.parametrize(
    ("english", "ratio", "verdict"), [(OPENER, 1, "unclear"), (PLAIN, 0, "down")]
)
def test_an_english_only_marker_is_measured_on_the_english_answers(
    runs, wording, english, ratio, verdict
):
    row = row_of(runs(saying(OPENER), saying(english, GERMAN, wording=wording)), "opener")
    assert (row["ratio"]["value"], row["verdict"]) == (pytest.approx(ratio), verdict)


def test_a_series_shows_no_figure_for_a_stage_in_another_language(save, printed):
    stages = enumerate([OPENER, OPENER, GERMAN, PLAIN])
    text = printed("compare", *(save(f"step{n}.jsonl", saying(said)) for n, said in stages))
    assert "██?▁" in text


def test_answers_that_were_cut_short_are_no_fall_in_closing_offers(runs):
    whole = saying(f"{PLAIN} I hope this helps!")
    result = runs(whole, whole + saying(PLAIN, finish_reason="length") * 3)
    assert row_of(result, "closing_offer")["ratio"]["value"] == pytest.approx(1)


def test_garbled_answers_are_no_fall_in_dashes(runs):
    garbled = PLAIN.encode().decode("cp1252")
    [row] = em_dashes(runs(saying(PLAIN, "It boils."), saying(garbled, "It boils.")))
    assert (row["verdict"], row["rate_b"]) == ("no_evidence", None)
    [row] = em_dashes(runs(saying("It boils."), saying(PLAIN) + saying(garbled)[:1]))
    assert row["verdict"] == "up"


def test_the_same_marks_spread_more_evenly_are_no_rise(runs):
    bunched = [{"prompt": f"Topic {n}", "response": answer(10 * (n % 10 == 0))} for n in range(100)]
    even = [{"prompt": f"Topic {n}", "response": answer(1 + (n == 0))} for n in range(100)]
    [row] = em_dashes(runs(bunched, even))
    assert row["clustered_p"] < 0.001
    assert row["verdict"] == "unclear"


def test_records_without_prompts_are_compared_with_a_warning(runs):
    result = runs([{"text": answer(0)}] * 8, [{"text": answer(2)}] * 8)
    assert em_dashes(result)[0]["verdict"] == "up"
    assert "name no prompt" in result["contrasts"][0]["notes"][0]


def test_a_page_that_was_edited_is_kept(save, printed, tmp_path):
    page = tmp_path / "page.html"
    command = "compare", save("a.jsonl", plain_rows(1)), save("b.jsonl", plain_rows(2))
    for _ in range(2):
        printed(*command, f"--html={page}")
    assert list(tmp_path.glob("*.html")) == [page]
    for number in (1, 2):
        page.write_bytes(edited := page.read_bytes().replace(b"</h1>", b" (checked)</h1>"))
        printed(*command, f"--html={page}")
        assert (tmp_path / f"page.kept-{number}.html").read_bytes() == edited != page.read_bytes()


def test_names_stay_text(save, printed):
    file = save("r.jsonl", [r for m in ("[/b]\x1b[2J", "b", "c") for r in plain_rows(1, model=m)])
    text = printed("compare", file, "--by=model")
    assert "[/b]\\x1b[2J -> b" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "two or more"),
        (["--groups=base,sft"], "needs --by"),
        (["--by=model", "--groups=base,sff"], "Did you mean 'sft'"),
        (["--by=model", "--groups=base,BASE"], "twice"),
        (["--by=model", "--groups=base"], "nothing to compare"),
        (["--by=model", "--samples=2"], "for models"),
        (["--by=model", "--pair-by=nope"], "no field 'nope'"),
        (["--by=model", "--pair-by=model"], "in common"),
        (["--by=model", "demo"], "cannot split a model"),
        (["runs/missing.jsonl"], "no such file"),
    ],
)
def test_slips_are_named(save, printed, arguments, message):
    file = save("r.jsonl", plain_rows(0, model="base") + plain_rows(1, model="sft"))
    with pytest.raises(InputError, match=message):
        printed("compare", file, *arguments)
