"""The guard in the decode loop and in `generate`, with a model that means to write a given text."""

import random

import pytest
import torch

from emdash_guard.api import GuardLogitsProcessor
from emdash_guard.markers.marker import custom_marker
from emdash_guard.model.decoding import Decoder, Observer
from emdash_guard.model.loading import load_model
from emdash_guard.model.request import Request, Sampling
from emdash_guard.records.prompts import Message
from emdash_guard.steering.decoding import SteeredDecoder, Together, guarding
from emdash_guard.steering.steering import Steering
from tests.support.guarded_text import real_outputs, without_marks
from tests.support.tiny_models import save_tiny_model

HELLO = (Message(role="user", content="Hi"),)
GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny_model("llama", folder)
    return load_model(str(folder))


class Meaning(Observer):
    """Makes each row write the first of its texts that it still can."""

    def __init__(self, tokenizer, choices):
        def encode(text):
            return [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]

        self._choices = [list(map(encode, texts)) for texts in choices]

    def rewrite(self, logits, rows):
        logits.zero_()
        for scores, row in zip(logits, rows, strict=True):
            for rank, tokens in enumerate(reversed(self._choices[row.index]), 1):
                if tokens[: len(row.tokens)] == row.tokens:
                    scores[tokens[len(row.tokens)]] = rank
        return logits


def written(loaded, choices, words=()):
    meaning, guard = Meaning(loaded.tokenizer, choices), guarding(loaded, "ban", words)
    requests = [Request(HELLO, sampling=GREEDY, max_tokens=300)] * len(choices)
    rows = Decoder(loaded).generate(requests, lambda: Together([meaning, guard()]))
    return [row.response() for row in sorted(rows, key=lambda row: row.index)]


@pytest.fixture(scope="module")
def excerpts():
    """Of real outputs, around a hyphen or a dash that the gate does not count."""
    clean = (without_marks(text.encode()[:150].decode(errors="ignore")) for text in real_outputs())
    return random.Random(0).sample([text for text in clean if "-" in text or "–" in text], 40)


def test_the_decode_loop_changes_no_text_that_the_gate_would_not_count(loaded, excerpts):
    texts = [*excerpts, "It fell to –4°C.", "Run make test -- --watch", "Ha ;-)", "9—10"]
    assert [response.answer for response in written(loaded, [[t] for t in texts])] == texts


def test_the_processor_changes_no_text_that_the_gate_would_not_count(loaded, excerpts):
    guard, tokenizer = GuardLogitsProcessor(loaded.tokenizer), loaded.tokenizer
    prompt, width = tokenizer.encode("Hi\n"), loaded.model.config.vocab_size
    for text in [*excerpts, "It fell to –4°C.", "`a—b`", "9—10"]:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        for at, token in enumerate(tokens):
            scores = guard(torch.tensor([prompt + tokens[:at]]), torch.zeros(1, width))
            assert scores[0, token] == 0, text


@pytest.mark.parametrize("dash", [" – ", " - ", " -- ", " &mdash; "])
def test_a_dash_leaves_no_stub_and_does_not_end_the_answer(loaded, dash):
    meant = [f"A word{dash}next", "A word -next", "A word--next", "A word", "A word, next"]
    [response] = written(loaded, [meant])
    assert (response.answer, response.truncated) == ("A word, next", False)


def test_an_answer_goes_on_however_often_it_is_rewound(loaded):
    firsts = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
    listed = custom_marker("listed", words=[f"{first}q" for first in firsts])
    [response] = written(loaded, [[*(f"{first}q." for first in firsts), "1 will do."]], [listed])
    assert (response.answer, response.truncated) == ("1 will do.", False)
    assert response.details["rewinds"] == len(firsts)


def test_the_expected_rate_leaves_out_dashes_that_would_be_taken_back(loaded):
    request = Request(HELLO, sampling=Sampling(temperature=1), max_tokens=8)
    found = {}
    for guard in (None, "ban"):
        [(_, found[guard])] = SteeredDecoder(Decoder(loaded), Steering(guard=guard)).generate(
            [request]
        )
    assert found[None].expected["en_dash"] > 0 == found["ban"].expected["en_dash"]
    assert found["ban"].expected["colon"] > 0
