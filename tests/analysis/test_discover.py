"""`discover`, on prose drawn from ordinary English's own word frequencies."""

import json
import random

import pytest
from typer.testing import CliRunner
from wordfreq import top_n_list, word_frequency

from emdash_guard import api
from emdash_guard.analysis.discover.habits import discover
from emdash_guard.cli.app import app
from emdash_guard.errors import InputError
from emdash_guard.markers.document import Document
from emdash_guard.records.responses import read_responses
from tests.support.gate_runs import write_rows
from tests.support.study_data import RECORDED, study_file

WORDS = [word for word in top_n_list("en", 1500) if word.isalpha()]
WEIGHTS = [word_frequency(word, "en") for word in WORDS]
TIC = "make no mistake about it"


def answers(seed, count=300, edit=lambda number, sentences: sentences, prompt="Task {}".format):
    chance = random.Random(seed)

    def sentence():
        return " ".join(chance.choices(WORDS, WEIGHTS, k=chance.randint(6, 14))).capitalize() + "."

    texts = (" ".join(edit(n, [sentence() for _ in range(6)])) for n in range(count))
    return [(prompt(number), text, False) for number, text in enumerate(texts)]


def adding(text, every, at=3):
    return lambda n, sentences: [*sentences[:at], *[text] * (n % every == 0), *sentences[at:]]


def found(*sides):
    return [(habit.kind, habit.text) for habit in discover(*sides).habits]


REFERENCE = answers("reference")


def test_two_sides_that_write_alike_have_no_habit():
    assert [found(answers(seed), REFERENCE) for seed in range(5)] == [[]] * 5


def test_a_phrase_in_one_answer_of_twenty_is_one_finding_with_both_rates():
    ours = answers(0, edit=adding(f"{TIC.capitalize()}.", 20))
    [habit] = discover(ours, REFERENCE).habits
    assert (habit.text, habit.responses.share, habit.reference.count) == (TIC, 0.05, 0)
    words = sum(len(text.split()) for _, text, _ in ours)
    assert habit.responses.rate == pytest.approx(15_000 / words)
    assert TIC in habit.example.lower()


@pytest.mark.parametrize(
    ("text", "at", "expected"),
    [
        ("Splendid question.", 0, ("opening", "splendid question")),
        ("Shall we carry on.", 6, ("ending", "shall we carry on")),
        ("And; so.", 3, ("punctuation", ";")),
    ],
)
def test_openings_endings_and_punctuation(text, at, expected):
    assert expected in found(answers(0, edit=adding(text, 4, at)), REFERENCE)


@pytest.mark.parametrize(("at", "kind"), [(0, "opening"), (7, "ending")])
def test_the_marker_of_a_mark_at_one_end_counts_it_only_there(at, kind):
    ours = answers(0, edit=adding("And; so.", 1, at))
    habits = discover(ours, answers(1, edit=adding("And; so.", 1))).habits
    [habit] = [habit for habit in habits if habit.text == ";"]
    assert habit.kind == kind
    assert len(Document("One; a. Two; b. Three; c. Four. Five; d.").spans(habit.marker)) == 1


def test_what_one_prompt_brings_out_is_no_habit_however_often():
    ours = answers(0, 200) + answers(1, 100, adding(f"{TIC}. " * 3, 1), prompt=lambda _: "Task 0")
    assert found(ours, REFERENCE) == []


def test_what_the_prompt_says_is_no_habit():
    def asked(number):
        return f"Task {number}" + " on lighthouses" * (number % 4 == 0)

    ours = answers(0, edit=adding("The lighthouse.", 4), prompt=asked)
    assert found(ours, answers(1, prompt=asked)) == []
    unasked = answers(0, edit=adding("The lighthouse.", 4))
    assert found(unasked, REFERENCE) == [("phrase", "the lighthouse")]


def test_longer_answers_alone_are_no_habit():
    longer = [
        (p, f"{a} {b}", False) for (p, a, _), (_, b, _) in zip(answers(0), answers(1), strict=True)
    ]
    assert found(longer, REFERENCE) == []


def test_an_answer_that_was_cut_short_has_no_ending():
    cut = [(p, text, True) for p, text, _ in answers(0, edit=adding("Shall we carry on.", 4, 6))]
    assert found(cut, REFERENCE) == [("phrase", "shall we carry on")]


def test_with_no_reference_rare_words_stand_out_against_ordinary_english():
    assert found(answers(0, edit=adding("Delve.", 10))) == [("word", "delve")]


def test_with_no_reference_a_long_phrase_of_common_words_and_an_opening_stand_out():
    ours = answers(0, 60, adding("And that is all there is to it.", 6))
    assert found(ours) == [("phrase", "and that is all there is to it")]
    assert found(answers(0, 60, adding("Good call.", 4, at=0))) == [("opening", "good call")]
    assert [found(answers(seed, 60)) for seed in range(5)] == [[]] * 5


def test_with_no_reference_nouns_are_subjects_and_contractions_are_common():
    for sentence in ("In the skillet.", "Of irrigation.", "It don't."):
        assert found(answers(0, 100, adding(sentence, 10))) == []


@pytest.mark.parametrize("apostrophe", "'’")
def test_an_apostrophe_is_never_a_habit(apostrophe):
    starts = (
        "It's",
        "We'll",
        "I'm",
        "You're",
        "They've",
        "He'd",
        "Don't",
        "Let's",
        "Who's",
        "Isn't",
    )

    def contracted(number, sentences):
        return [
            f"{starts[number % 10]} {sentences[0].lower()}".replace("'", apostrophe),
            *sentences[1:],
        ]

    assert apostrophe not in [text for _, text in found(answers(0, 60, contracted), REFERENCE[:60])]


def test_chinese_against_a_reference():
    def side(seed, tic):
        chance = random.Random(seed)
        texts = ("".join(chance.choices("天地人山水日月风云花草木", k=40)) for _ in range(100))
        return [
            (f"题{n}", f"{t}。{tic * (n % 3 == 0)}{t[::-1]}。", False) for n, t in enumerate(texts)
        ]

    assert [text for _, text in found(side(0, "总而言之"), side(1, ""))] == ["总而言之"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sides = {"new": answers(0, 100, adding(f"[b]{TIC}[/b]—so.", 3)), "old": answers(1, 100)}
    for name, side in (sides | {"few": sides["new"][:5]}).items():
        write_rows(tmp_path / f"{name}.jsonl", [{"prompt": p, "reply": t} for p, t, _ in side])
    return lambda *args: CliRunner().invoke(app, ["discover", *args])


def test_the_markers_file_counts_what_was_reported(run, tmp_path):
    result = run("new.jsonl", "--against=old.jsonl", "--out=habits.yaml", "--json")
    habits = json.loads(result.stdout)["habits"]
    assert {TIC, "—"} <= {habit["text"] for habit in habits}
    markers = api.read_markers(tmp_path / "habits.yaml")
    texts = [response.answer for response in read_responses("new.jsonl")]
    for habit in habits:
        assert sum(api.count(t, habit["marker"], markers=markers) for t in texts) == habit["count"]
    printed = run("new.jsonl", "--against=old.jsonl", "--out=habits.yaml", "--force").stdout
    assert f"[b]{TIC}[/b]" in printed
    assert "read from reply" in printed


@pytest.mark.parametrize("out", ["old.jsonl", "./new.jsonl"])
def test_out_never_replaces_what_is_read(run, tmp_path, out):
    before = (tmp_path / out).read_bytes()
    error = run("new.jsonl", "--against=old.jsonl", f"--out={out}", "--force").exception
    assert "what this command reads" in str(error)
    assert (tmp_path / out).read_bytes() == before


def test_out_keeps_an_edited_file_unless_forced(run, tmp_path):
    run("few.jsonl", "--out=habits.yaml")
    file = tmp_path / "habits.yaml"
    file.write_text(edited := f"{file.read_text()}# Keep these.\n")
    # The refusal comes before the responses are looked for.
    assert "--force" in str(run("absent.jsonl", "--out=habits.yaml").exception)
    assert file.read_text() == edited
    assert run("few.jsonl", "--out=habits.yaml", "--force").exit_code == 0
    assert "Keep these" not in file.read_text()


GERMAN = [
    (f"Frage {n}", "Das ist eine gute Idee, und sie kostet nicht viel.", False) for n in range(30)
]


def test_short_answers_in_another_language_are_not_set_against_english(run, tmp_path):
    rows = [{"prompt": p, "response": t} for p, text, _ in GERMAN for t in (text, "Gerne!")]
    write_rows(tmp_path / "german.jsonl", rows)
    assert "text in German needs a reference" in str(run("german.jsonl").exception)
    mixed = discover([*answers(0, 100), *GERMAN, ("Last task", "Yes.", False)])
    assert (mixed.habits, mixed.corpus.groups) == ([], 101)
    assert mixed.corpus.sides[0].foreign == {"German": 30}


def test_a_reference_in_another_language_is_refused():
    with pytest.raises(InputError, match="in German, and the reference is in English"):
        discover(GERMAN, REFERENCE)


def test_too_few_prompts_are_not_called_clean(run):
    assert "Too little evidence" in run("few.jsonl", "--against=old.jsonl").stdout


def test_recorded_answers_differ_from_steered_ones_and_not_within_one_model():
    plain, steered, other = (
        [(row.prompt, row.answer, row.truncated) for row in read_responses(RECORDED / name)]
        for name in (
            "smollm3-3b_instructions.jsonl",
            "smollm3-3b_steered.jsonl",
            "smollm2-360m.jsonl",
        )
    )
    assert found(plain, steered)[0] == ("punctuation", "—")
    assert found(other[::2], other[1::2]) == []


def test_real_stories_differ_in_style_and_not_within_one_model():
    gpt, llama = (
        [(row.prompt, row.answer, False) for row in read_responses(study_file(name))][:100]
        for name in ("slopscore_gpt-5-mini.json", "slopscore_llama-4-maverick.json")
    )
    assert found(gpt, llama)[0] == ("punctuation", "—")
    assert found(llama[::2], llama[1::2]) == []
