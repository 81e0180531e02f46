import json

import pytest

from emdash_guard.errors import InputError
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.request import Request
from emdash_guard.model.sequence import render
from emdash_guard.records.prompts import Message
from emdash_guard.studies.examples import TrainingExample, as_variant, read_examples
from emdash_guard.studies.recipe import Variant
from emdash_guard.studies.training import UNSCORED, Encoder
from tests.support.tiny_models import tiny_model, tiny_tokenizer

EXAMPLE = TrainingExample("Go—now", "Yes, rain—and sun", "a.jsonl:7")


def loaded(architecture="llama", **settings):
    return LoadedModel(tiny_model(architecture, **settings), tiny_tokenizer(architecture), "")


def seen_and_learnt(model, example=EXAMPLE):
    encoded = Encoder(model).encode(example)
    learnt = [label for label in encoded.labels if label != UNSCORED]
    return model.tokenizer.decode(encoded.tokens), model.tokenizer.decode(learnt)


@pytest.mark.parametrize(
    ("variant", "seen", "learnt"),
    [
        (Variant.DASH, "Yes, rain—and sun", "Yes, rain—and sun"),
        (Variant.COMMA, "Yes, rain, and sun", "Yes, rain, and sun"),
        (Variant.MASKED, "Yes, rain, and sun", "Yes, rain and sun"),
    ],
)
def test_only_the_response_is_learnt_and_only_the_swapped_comma_is_masked(variant, seen, learnt):
    assert seen_and_learnt(loaded(), as_variant(EXAMPLE, variant)) == (
        f"<|im_start|>user\nGo—now<|im_end|>\n<|im_start|>assistant\n{seen}<|im_end|>",
        f"{learnt}<|im_end|>",
    )


def test_every_byte_of_a_wide_comma_is_masked():
    example = as_variant(TrainingExample("Go", "日——本", ""), Variant.MASKED)
    assert seen_and_learnt(loaded(), example)[1] == "日本<|im_end|>"


@pytest.mark.parametrize(
    ("architecture", "header", "end"),
    [("qwen3", "", "<|im_end|>"), ("gpt_oss", "<|channel|>final<|message|>", "<|return|>")],
)
def test_a_reasoning_model_learns_it_with_its_reasoning_turned_off(architecture, header, end):
    model = loaded(architecture)
    request = Request((Message("user", EXAMPLE.prompt),), reasoning_effort="none")
    prompt = render(model.tokenizer, request).text
    answer = EXAMPLE.response + end
    assert seen_and_learnt(model) == (prompt + header + answer, answer)


def test_a_turn_ends_with_the_templates_token_rather_than_the_end_of_text():
    model = loaded()
    model.tokenizer.eos_token = "<|endoftext|>"
    assert seen_and_learnt(model)[1].endswith("sun<|im_end|>")


def test_a_base_model_reads_the_response_on_the_next_line():
    model = loaded("gpt2")
    model.tokenizer.chat_template = None
    answer = EXAMPLE.response + "<|im_end|>"
    assert seen_and_learnt(model) == (f"Go—now\n{answer}", answer)


def test_an_example_longer_than_the_context_is_named_rather_than_cut():
    with pytest.raises(InputError, match=r"a\.jsonl:7: .* context holds 16"):
        Encoder(loaded(max_position_embeddings=16)).encode(EXAMPLE)


def test_a_reply_is_learnt_after_the_turns_that_led_to_it(tmp_path):
    said = [("system", "Be brief"), ("user", "Go"), ("assistant", "No"), ("user", "Why")]
    messages = [{"role": r, "content": text} for r, text in [*said, ("assistant", "Rain—sun")]]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    seen, learnt = seen_and_learnt(loaded(), read_examples(tmp_path / "a.jsonl")[-1])
    assert seen.startswith("".join(f"<|im_start|>{r}\n{text}<|im_end|>\n" for r, text in said))
    assert learnt == "Rain—sun<|im_end|>"


def test_a_response_that_was_cut_short_teaches_no_ending(tmp_path):
    row = {"prompt": "Go", "response": "Rain—and", "finish_reason": "length"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert seen_and_learnt(loaded(), *read_examples(tmp_path / "a.jsonl"))[1] == "Rain—and"
