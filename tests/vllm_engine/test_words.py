"""Taking tokens back in the real scheduler, held against the same guard in transformers."""

import json
import re

import pytest
from prometheus_client import REGISTRY
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.platforms.cpu import CpuPlatform
from vllm.sampling_params import StructuredOutputsParams

from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import custom_marker
from tests.support.guarded_text import marks
from tests.vllm_engine.engines import (
    TOLERANCE,
    Ask,
    assert_readings,
    engine,
    generate,
    output_error,
    prompt,
)
from tests.vllm_plugin.subjects import make_subject

LISTED = custom_marker("listed", words=["q", "qq", "zq", "qz", "z z", "the", "rain"])


@pytest.fixture(scope="module", params=["sync", "async"])
def running(request, tmp_path_factory):
    subject = make_subject("qwen3", tmp_path_factory.mktemp("qwen3"))
    stock = CpuPlatform.check_and_update_config

    def as_on_a_gpu(_, config):
        stock(config)
        config.scheduler_config.async_scheduling = request.param == "async"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuPlatform, "check_and_update_config", as_on_a_gpu)
        small = {"num_gpu_blocks_override": 6, "max_model_len": 128}
        with engine(subject, dial="full", words=(LISTED,), **small) as llm:
            core = llm.llm_engine.engine_core.engine_core
            assert (core.batch_queue is not None) == (request.param == "async")
            yield subject, llm


def leaning(subject, *pieces, by=9.0):
    return {subject.tokenizer.encode(piece)[0]: by for piece in pieces}


def reworded(subject, ask):
    found = subject.guarded(ask.prompt, ask.tokens, ask.strength, ask.guard, ask.bias, [LISTED])
    return found.tokens, found.rewinds


def counted_rewinds(kind="words"):
    samples = (sample for metric in REGISTRY.collect() for sample in metric.samples)
    own = (sample for sample in samples if sample.name == "emdash_interventions_total")
    return sum(sample.value for sample in own if sample.labels["kind"] == kind)


def test_a_batch_is_rewound_as_in_transformers_and_keeps_its_readings(running):
    subject, llm = running
    bias, rewinds = leaning(subject, "q", "z", " ", " the", " rain"), 0
    asks = [
        Ask(prompt(length, length), strength, "ban", tokens=10, bias=bias, dial="full")
        for length, strength in [(28, 1.0), (29, 0.0), (27, 1.0), (30, 0.5), (3, 1.0)]
    ]
    before = counted_rewinds()
    for ask, output in zip(asks, generate(llm, asks), strict=True):
        [result] = output.outputs
        expected, count = reworded(subject, ask)
        rewinds += count
        assert list(result.token_ids) == expected
        assert Document(result.text).count(LISTED) == 0
        assert all(token in step for token, step in zip(expected, result.logprobs, strict=True))
        assert_readings(subject, ask, expected, output.emdash)
    assert counted_rewinds() - before == rewinds >= 5


def test_each_request_of_a_mixed_batch_gets_its_own_logprobs(running):
    """vLLM packs a step's logprobs by position, and the guard holds some outputs back.

    The request with the most logprobs ends first, so held rows differ in width from later ones.
    """
    subject, llm = running
    bias = leaning(subject, "q", "z", " ", " the", " rain")
    asks = [
        Ask(prompt(3, 3), 1.0, "ban", tokens=8, bias=bias, top=3),
        Ask(prompt(4, 4), 0.0, tokens=2, top=12),
        Ask(prompt(5, 5), 0.0, "ban", tokens=6, bias=bias, top=None),
        Ask(prompt(6, 6), 1.0, tokens=8, top=2),
        Ask(prompt(7, 7), 0.5, "ban", tokens=6, bias=bias, top=5),
    ]
    before = counted_rewinds()
    for ask, output in zip(asks, generate(llm, asks), strict=True):
        [result] = output.outputs
        if ask.top is None:
            assert result.logprobs is None
            continue
        assert output_error(subject, ask, output, words=[LISTED]) < TOLERANCE
        for token, step in zip(result.token_ids, result.logprobs, strict=True):
            assert (len(step), step[token].rank) == (ask.top, 1)
    assert counted_rewinds() - before >= 2


def test_dashes_are_taken_back_as_in_transformers(running):
    subject, llm = running
    bias = leaning(subject, "–", "--", "-", " ", "x", "5")
    asks = [
        Ask(prompt(length, length), 0.0, mode, tokens=8, bias=bias)
        for length, mode in [(28, "ban"), (29, "redirect"), (3, "ban")]
    ]
    before, rewinds = counted_rewinds("dashes"), 0
    for ask, output in zip(asks, generate(llm, asks), strict=True):
        expected, count = reworded(subject, ask)
        rewinds += count
        assert list(output.outputs[0].token_ids) == expected
        assert marks(output.outputs[0].text) == []
    assert counted_rewinds("dashes") - before == rewinds >= 2


def test_a_text_is_changed_only_if_the_gate_would_count_it(running):
    """Each grammar allows a text, which the model prefers, and the same with "!" for its dash."""
    subject, llm = running
    kept = ["At –4°C", "ls --all", "`a—b`", "9—10", "y = up - down"]
    stopped = ["It is – no", "so - no", "a ` b—c", "9—no", "so -- no"]
    settings = []
    for text in kept + stopped:
        other = re.sub(" ?[-–—]+", "!", text)
        either = [{"type": "const_string", "value": value} for value in (text, other)]
        tag = {"type": "structural_tag", "format": {"type": "or", "elements": either}}
        settings.append(
            SamplingParams(
                temperature=0,
                max_tokens=20,
                logit_bias=leaning(subject, "!", by=-50),
                structured_outputs=StructuredOutputsParams(structural_tag=json.dumps(tag)),
                extra_args={"emdash_guard": "ban", "emdash_words": "off"},
            )
        )
    prompts = [{"prompt_token_ids": prompt(5, 0)}] * len(settings)
    texts = [output.outputs[0].text for output in llm.generate(prompts, settings, use_tqdm=False)]
    assert texts == [*kept, "It is! no", "so! no", "a ` b!c", "9!no", "so! no"]


def written(llm, **settings):
    settings = SamplingParams(**{"temperature": 0, "max_tokens": 4, "ignore_eos": True} | settings)
    return llm.generate({"prompt_token_ids": prompt(5, 0)}, settings, use_tqdm=False)[0].outputs


@pytest.mark.parametrize(
    ("arguments", "is_guarded"),
    [
        (None, True),
        ({"emdash_words": "off"}, False),
        ({"emdash_guard": "off"}, False),
        ({"emdash_guard": "off", "emdash_words": "on"}, True),
    ],
)
def test_a_request_can_switch_it(running, arguments, is_guarded):
    subject, llm = running
    bias = leaning(subject, " rain", by=50)
    for result in written(llm, logit_bias=bias, extra_args=arguments, n=2, temperature=0.5, seed=1):
        assert len(result.token_ids) == 4
        assert (Document(result.text).count(LISTED) == 0) == is_guarded


def test_a_request_that_can_write_nothing_else_is_not_ended_early(running):
    subject, llm = running
    [result] = written(llm, allowed_token_ids=list(leaning(subject, " rain")))
    assert result.text == " rain" * 4


def test_a_structural_tag_is_rewound_with_the_text(running):
    subject, llm = running
    either = [{"type": "const_string", "value": value} for value in ("a q b", "a x y")]
    tag = {"type": "structural_tag", "format": {"type": "or", "elements": either}}
    constraint = StructuredOutputsParams(structural_tag=json.dumps(tag))
    common = {"logit_bias": leaning(subject, "q", " ", by=50), "max_tokens": 8}
    for words, expected in (("off", "a q b"), ("on", "a x y")):
        own = {"extra_args": {"emdash_words": words}, "ignore_eos": False}
        assert written(llm, structured_outputs=constraint, **common, **own)[0].text == expected


def test_a_client_cannot_name_tokens_to_avoid(running):
    with pytest.raises(VLLMValidationError, match="Unknown argument"):
        written(running[1], extra_args={"emdash_avoided": [5, 10**9]})
