"""Where the penalty lands for each kind of marker, with a real tokenizer and no model."""

import pytest

from emdash_guard.fitting.hazards import Hazards, Steps, labels_of, replacements_in
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.marker import custom_marker
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.loading import load_tokenizer
from emdash_guard.steering.vocabulary import read_vocabulary


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(find_checkpoint("demo"))


@pytest.fixture(scope="module")
def learnt(tokenizer):
    vocabulary = read_vocabulary(tokenizer)

    def learnt(marker, answers=()):
        hazards = Hazards(
            BUILT_IN[marker] if isinstance(marker, str) else marker, tokenizer, vocabulary
        )
        hazards.learn(answers)
        return hazards

    return learnt


@pytest.fixture(scope="module")
def answer(tokenizer):
    def answer(text, prompt="Go.", chance=0.5, **others):
        """`others` gives the tokens that were likely too, in place of each written one."""
        tokens = tokenizer.encode(text)
        pieces = [tokenizer.decode([token]) for token in tokens]
        choices = [
            {token: chance}
            | {tokenizer.encode(other)[0]: 0.1 for other in others.get(piece.strip(), ())}
            for token, piece in zip(tokens, pieces, strict=True)
        ]
        return Steps(prompt, tokens, pieces, choices)

    return answer


def written(hazards, steps):
    """Each written token that has a hazard, and None for each that came too late."""
    found = zip(steps.pieces, steps.tokens, labels_of([hazards], steps), strict=True)
    shown = [
        (piece, own.labels if own.labels is None else round(own.labels.get(token, 0), 1))
        for piece, token, own in found
    ]
    return [(piece, hazard) for piece, hazard in shown if hazard != 0]


def test_a_phrase_is_penalised_where_the_model_commits_to_it(learnt, answer):
    marker = custom_marker("own", words=["plays a crucial role"])
    certain = answer("Sleep plays a crucial role here.", chance=0.99)
    assert written(learnt(marker, [certain] * 20), certain) == [
        (" plays", 1.0),
        *((piece, None) for piece in (" a", " crucial", " role")),
    ]
    unsure = answer("Sleep plays a crucial role here.")
    hazards = [hazard for _, hazard in written(learnt(marker, [unsure] * 20), unsure)]
    assert hazards == pytest.approx([0.125, 0.25, 0.5, 1.0], abs=0.06)


def test_a_word_that_the_prompt_has_is_no_habit(learnt, answer):
    hazards = learnt("stock_words")
    assert written(hazards, answer("A vibrant town.")) == [(" vibrant", 1.0)]
    assert written(hazards, answer("A vibrant town.", prompt="Use the word Vibrant.")) == []


def test_a_list_of_thousands_is_known_before_any_answer_has_a_word(learnt, tokenizer):
    words = [word[1:] for word in tokenizer.get_vocab() if word[0] == "Ġ" and len(word) > 10]
    words = sorted(word for word in words if word.isalpha() and word.isascii())[:3000]
    anywhere = learnt(custom_marker("own", words=words)).anywhere
    assert {anywhere[tokenizer.encode(f" {word}")[0]] for word in words} == {1.0}


def test_an_opener_counts_only_at_the_opening_and_so_does_its_stand_in(learnt, answer, tokenizer):
    opened = answer("Sure! It is blue.", Sure=["Certainly", "Blue"])
    hazards = learnt("opener", [opened] * 3)
    [first, *_] = labels_of([hazards], opened)
    assert {tokenizer.decode([t]) for t, hazard in first.labels.items() if hazard > 0.7} == {
        "Sure",
        "Certainly",
    }
    assert written(hazards, answer("It is blue.\nSure! It is.")) == []


def test_the_first_bytes_of_an_emoji_are_no_stand_in(learnt, answer, tokenizer):
    part = tokenizer.encode("🦩")[0]
    assert "\ufffd" in tokenizer.decode([part])
    assert part not in learnt("opener", [answer("Sure! It is blue.", Sure=["🦩"])] * 3).cues


def test_bold_is_penalised_where_it_opens_and_may_still_be_closed(learnt, answer):
    bold = answer("Use **the map** today.")
    [opening, *rest] = written(learnt("bold", [bold] * 20), bold)
    assert opening == (" **", pytest.approx(0.95, abs=0.06))
    assert rest == [("the", None), (" map", None), ("**", None)]


def test_a_list_of_three_is_penalised_on_its_commas_and_not_on_its_items(learnt, answer, tokenizer):
    triad, plain = answer("It is fast, cheap, and safe."), answer("It is fast, but it is safe.")
    others = ["It is red, wet, and cold.", "We are tall, thin, and old."]
    hazards = learnt("triad", [triad, *map(answer, others)] * 2 + [plain] * 12)
    assert {tokenizer.decode([token]) for token in hazards.cues} == {",", " and"}
    found = [each for each in written(hazards, triad) if each[1] is None or each[1] > 0.2]
    assert found == [(",", 0.6), (",", 0.6), (" and", 1.0), (" safe", None)]
    assert all(hazard < 0.3 for _, hazard in written(hazards, plain))


def test_a_phrase_that_was_only_begun_is_led_up_to(learnt, answer):
    marker = custom_marker("own", words=["paves the way"])
    [phrase] = learnt(marker, [answer("This opens doors.", opens=[" paves"])]).lead_ups()
    assert (phrase.rest, phrase.places[0].step) == (" paves the way", 1)


def test_a_rare_word_that_keeps_taking_a_marks_place_is_found(answer):
    def found(word):
        steps = answer(f"A rich {word} of life.")
        totals = [0.6 * (step == 2) for step in range(len(steps.tokens))]
        return list(replacements_in([(steps, totals)] * 3, [BUILT_IN["stock_words"]]))

    assert (found("mosaic"), found("mix")) == (["mosaic"], [])
