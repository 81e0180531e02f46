import random

import pytest

from emdash_guard.errors import InputError
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import custom_marker
from emdash_guard.steering.steering import Steering
from tests.support.guarded_text import HARMONY, SMOL, THOUGHT, TOKENIZERS, guarded

LISTED = custom_marker(
    "listed", words=["delve", "vital", "a testament to", "in-depth", "élan", "总之"], inflect=True
)


def kept(name, text, prompt=""):
    """The text up to the first rewind, and what was shown by then."""
    under = guarded(name)
    draft = under.draft(prompt, [LISTED])
    tokens = under.encode(text)
    for count, token in enumerate(tokens, 1):
        if draft.add(token, is_last=count == len(tokens)):
            assert draft.avoided == [tokens[len(draft)]]
            break
    assert draft.settled <= len(draft)
    return under.tokenizer.decode(tokens[: len(draft)]).rstrip(" ")


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("We delve in.", "We"),
        ("We were DELVING", "We were"),
        ("Delve", ""),
        ("It is a\ntestament  to us.", "It is a\n"),
        ("An in-depth look", "An"),
        ("Such élan!", "Such"),
        ("好。总之很好", "好。"),
        ("Press ` and delve in.", "Press ` and"),
        ("```text\nWe delve in, and it rains.\n```", "```text\nWe"),
        ("Run `x`, vital as it is.", "Run `x`,"),
    ],
)
def test_it_goes_back_to_where_the_word_began(name, text, left):
    assert kept(name, text) == left


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize(
    "text",
    [
        "Deliver vitality and revitalise a testament today.",
        "Call `delve(x)` at https://a.org/vital/delve now.",
        "```py\nvital = delve\n```",
    ],
)
def test_other_words_code_and_addresses_are_left_alone(name, text):
    assert kept(name, text) == text


def test_reasoning_is_left_alone_and_the_end_of_a_message_ends_a_word():
    thought = THOUGHT.replace("a—b", "vital.") + "<|channel|>commentary<|message|>So"
    assert kept("gpt_oss", f"{thought} vital<|end|>x", HARMONY) == thought


def test_only_a_possible_start_is_held_back():
    smol = guarded(SMOL)
    draft, shown = smol.draft(words=[LISTED]), []
    for token in smol.encode("It was a long day"):
        draft.add(token)
        shown.append(draft.settled)
    assert shown == [1, 2, 2, 4, 5]


def test_a_word_stays_only_if_nothing_else_can_be_drawn():
    smol = guarded(SMOL)
    draft, [word] = smol.draft(words=[LISTED], ends=[2]), smol.encode(" vital")
    assert draft.add(word, is_last=True) == "words"
    assert draft.avoided == [word, 2]
    assert draft.add(word, is_last=True) is None
    assert draft.settled == 1


@pytest.mark.parametrize("name", TOKENIZERS)
def test_no_walk_shows_a_listed_word(name):
    under, rng, rewinds = guarded(name), random.Random(0), 0
    pieces = [
        "del",
        "ve",
        "ving",
        " ",
        " ",
        "vit",
        "al",
        "a test",
        "ament",
        " to",
        ".",
        "\n",
        "总之",
    ]
    for _ in range(200):
        draft, tokens, coming = under.draft(words=[LISTED]), [], []
        while len(tokens) < 24:
            coming = coming or under.encode(rng.choice([*pieces, " a testament to", " vital"]))
            if (token := coming.pop(0)) in draft.avoided:
                continue
            tokens.append(token)
            if draft.add(tokens[-1], is_last=len(tokens) == 24):
                tokens, coming, rewinds = tokens[: len(draft)], [], rewinds + 1
        assert draft.settled == 24
        assert Document(under.tokenizer.decode(tokens)).count(LISTED) == 0
    assert rewinds > 100


@pytest.mark.parametrize(
    ("marker", "cause"),
    [
        (custom_marker("mine", words=["a"], pattern="b+"), "is a pattern"),
        (custom_marker("mine", words=["a"], at="ending"), "edge"),
        (BUILT_IN["triad"], "no list of words"),
        (BUILT_IN["em_dash"], "a guard of their own"),
    ],
)
def test_what_it_cannot_enforce_is_refused(marker, cause):
    with pytest.raises(InputError, match=cause):
        Steering.parse(words=[marker])
