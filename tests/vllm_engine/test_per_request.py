"""One engine, many requests, each steered as it asks."""

from dataclasses import replace

import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from emdash_guard.backends.vllm.steering import cache_salt
from emdash_guard.steering.steering import Steering
from tests.vllm_engine.engines import (
    TOLERANCE,
    Ask,
    assert_matches,
    engine,
    generate,
    mixed_batch,
    output_error,
    prompt,
    with_dials,
    workers,
)
from tests.vllm_plugin.subjects import make_subject

ENGINES = [
    ("qwen3", "eager"),
    ("llama", "eager"),
    ("qwen3", "compiled"),
    ("llama", "compiled"),
]


@pytest.fixture(scope="module", params=ENGINES, ids="-".join)
def running(request, tmp_path_factory):
    architecture, mode = request.param
    subject = make_subject(architecture, tmp_path_factory.mktemp(architecture))
    # Five usable blocks of 32 tokens: few enough that a test can force preemption.
    with engine(
        subject,
        dial="full",
        enforce_eager=mode == "eager",
        num_gpu_blocks_override=6,
        max_model_len=128,
    ) as llm:
        config = llm.llm_engine.vllm_config
        assert config.model_config.using_transformers_backend() == (architecture == "llama")
        assert bool(config.compilation_config.mode) == (mode == "compiled")
        assert config.cache_config.enable_prefix_caching
        yield subject, llm


def preemptions(llm):
    return next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")


def test_a_mixed_batch_with_chunked_prefill_and_recycled_slots(running):
    subject, llm = running
    assert_matches(subject, llm, with_dials(mixed_batch(subject)))


def test_a_slot_keeps_nothing_of_its_last_request(running):
    subject, llm = running
    *_, guarded, _, _ = mixed_batch(subject)
    for number, (strength, guard) in enumerate([(1, "ban"), (0, None), (1, None), (0, "redirect")]):
        ask = Ask(prompt(4, 10 + number), strength, guard, tokens=2, bias=guarded.bias)
        assert_matches(subject, llm, [ask])


def test_a_warm_prefix_cache_serves_only_the_same_steering(running):
    subject, llm = running
    shared = prompt(70, 20)
    for strength in (1.0, 0.0, 0.5):
        outputs = [
            assert_matches(subject, llm, [Ask(shared, strength, tokens=2, dial="full")])
            for _ in range(2)
        ]
        assert [output.num_cached_tokens for [output] in outputs] == [0, 64]


def test_a_client_cannot_reach_other_steering_through_its_own_salt(running):
    subject, llm = running
    salt, shared = cache_salt(Steering(subject.circuit), None), prompt(40, 21)
    assert_matches(subject, llm, [Ask(shared, 1.0, tokens=1)])
    [output] = assert_matches(subject, llm, [Ask(shared, 0.0, tokens=1, salt=salt)])
    assert output.num_cached_tokens == 0


def test_without_the_salt_the_cache_would_leak(running, monkeypatch):
    subject, llm = running
    monkeypatch.setattr("vllm_emdash.admission.cache_salt", lambda *_: None)
    steered, plain = (Ask(prompt(70, 22), strength, tokens=1) for strength in (1.0, 0.0))
    generate(llm, [steered])
    [output] = generate(llm, [plain])
    assert output.num_cached_tokens == 64
    assert output_error(subject, plain, output) > 10 * TOLERANCE


def test_preempted_requests_resume_with_their_own_steering(running):
    subject, llm = running
    bias, before = mixed_batch(subject)[2].bias, preemptions(llm)
    # Each takes one block, and soon needs a second.
    asks = [
        Ask(prompt(28, 30 + number), strength, guard, tokens=10, bias=bias)
        for number, (strength, guard) in enumerate(
            [(0, None), (1, None), (0, "ban"), (1, "redirect")]
        )
    ]
    assert_matches(subject, llm, [replace(ask, dial="full") for ask in asks])
    assert preemptions(llm) > before


def test_a_request_that_says_nothing_is_steered(running):
    subject, llm = running
    ask = Ask(prompt(6, 40), tokens=2)
    settings = SamplingParams(temperature=0, max_tokens=2, logprobs=8, ignore_eos=True)
    [output] = llm.generate({"prompt_token_ids": ask.prompt}, settings, use_tqdm=False)
    assert output_error(subject, ask, output) < TOLERANCE


def test_a_bad_value_is_refused_and_the_engine_lives_on(running):
    subject, llm = running
    with pytest.raises(VLLMValidationError, match="a strength from 0 to 1"):
        generate(llm, [Ask(prompt(4, 41), strength=2)])
    assert_matches(subject, llm, [Ask(prompt(4, 41), tokens=1)])


def test_the_guard_leaves_structured_output_alone(running):
    _, llm = running
    settings = SamplingParams(
        temperature=0,
        max_tokens=12,
        logprobs=1,
        structured_outputs=StructuredOutputsParams(choice=["a—", "a!"]),
        logit_bias=dict.fromkeys(mixed_batch(running[0])[2].bias, 20.0),
        extra_args={"emdash_guard": "ban"},
    )
    [output] = llm.generate({"prompt_token_ids": prompt(4, 42)}, settings, use_tqdm=False)
    assert output.outputs[0].text == "a—"


def test_the_worker_reports_its_neurons(running):
    subject, llm = running
    neurons = [str(neuron) for neuron in subject.circuit.addresses]
    assert workers(llm) == [{"rank": 0, "neurons": neurons, "in_weights": False, "guard": True}]
