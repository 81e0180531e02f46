"""The decode loop, held against `model.generate` on every architecture."""

import random

import pytest
import torch
from transformers import generation

from emdash_guard.errors import BackendError, RequestError
from emdash_guard.model import decoding
from emdash_guard.model.decoding import Decoder, Observer, distribution, draw
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.request import Sampling
from emdash_guard.model.runner import ModelRunner
from tests.support.asking import ask
from tests.support.family_checks import decoding_error
from tests.support.tiny_models import ARCHITECTURES, tiny_model, tiny_tokenizer
from tests.support.versions import needs_transformers

PROMPTS = ["The rain in the night is well-known, and so is the sun.", "Hi", "The sun", "Hi"]
WARM = Sampling(1.0, 0.95)


def tiny(architecture="llama", **settings):
    return LoadedModel(tiny_model(architecture, **settings), tiny_tokenizer(architecture), "")


def rows_of(decoder, requests, observer=None):
    return sorted(decoder.generate(requests, observer), key=lambda row: row.index)


def generated_alone(loaded, row, **settings):
    prompt = torch.tensor([row.prompt.tokens], device=loaded.model.device)
    output = loaded.model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=len(row.tokens), **settings
    )
    return output[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [(name, {}) for name in (*ARCHITECTURES, "gemma3", "gemma4", "qwen3_5")]
    + [(name, {"sliding_window": 8}) for name in ("mistral", "gemma2", "gpt_oss")],
)
def test_greedy_tokens_are_those_of_generate(architecture, settings):
    loaded = tiny(architecture, **settings)
    budgets = (3, 60, 9, 14)
    requests = [ask(p, format="raw", max_tokens=n) for p, n in zip(PROMPTS, budgets, strict=True)]
    with_opening = [ask(p, max_tokens=6, reasoning_tokens=6) for p in PROMPTS[:3]]
    rows = rows_of(Decoder(loaded), requests)
    if architecture != "gpt_oss":  # there the closing tokens would be forced
        rows += rows_of(Decoder(loaded), with_opening)
    for row in rows:
        assert row.tokens == generated_alone(loaded, row)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_greedy_tokens_are_those_of_generate_on_a_gpu():
    loaded = tiny()
    loaded.model.cuda()
    for row in rows_of(Decoder(loaded), [ask(p, max_tokens=4 + len(p)) for p in PROMPTS]):
        assert row.tokens == generated_alone(loaded, row)


@pytest.mark.parametrize(
    "family",
    [
        "bart",
        pytest.param("git", marks=needs_transformers("5.25", "GIT adds its cache's length twice")),
        pytest.param("moss_transcribe_diarize", marks=needs_transformers("5.20", "a newer family")),
    ],
)
def test_a_model_that_takes_no_positions_is_not_padded(family):
    assert decoding_error(tiny(family)) < 1e-3


def test_repetition_penalty_is_that_of_generate():
    loaded, sampling = tiny(), Sampling(repetition_penalty=1.5)
    requests = [ask(p, sampling=sampling, max_tokens=8 + 4 * i) for i, p in enumerate(PROMPTS)]
    for row in rows_of(Decoder(loaded), requests):
        assert row.tokens == generated_alone(loaded, row, repetition_penalty=1.5)


@pytest.mark.parametrize("spread", [0.5, 6])
@pytest.mark.parametrize(
    "sampling",
    [Sampling(1.0), Sampling(0.7, 0.9), Sampling(1.3, 0.8, 20), Sampling(0.9, 0.95, 0, 0.05)],
)
def test_the_distribution_is_that_of_generate(sampling, spread):
    logits = torch.randn(8, 3000, generator=torch.Generator().manual_seed(0)) * spread
    warpers = [
        generation.TemperatureLogitsWarper(sampling.temperature),
        generation.TopKLogitsWarper(sampling.top_k or 3000),
        generation.TopPLogitsWarper(sampling.top_p),
        generation.MinPLogitsWarper(sampling.min_p),
    ]
    expected = generation.LogitsProcessorList(warpers)(None, logits.clone()).softmax(-1)
    torch.testing.assert_close(distribution(logits, sampling), expected)


def test_draws_follow_the_probabilities_and_skip_impossible_tokens():
    uniforms = [0.0, *((i + 0.5) / 98 for i in range(98)), 1 - 1e-12]
    tokens = draw(torch.tensor([[0, 0.5, 0, 0.5, 0]]).repeat(100, 1), uniforms)
    assert tokens.bincount(minlength=5).tolist() in ([0, 50, 0, 50, 0], [0, 51, 0, 49, 0])


def samples(count=3, **settings):
    return [
        ask(prompt, sampling=WARM, sample=i, max_tokens=4 + 3 * i, **settings)
        for prompt in PROMPTS[:3]
        for i in range(count)
    ]


def test_a_sample_does_not_depend_on_its_batch():
    loaded = tiny()
    together = [row.tokens for row in rows_of(Decoder(loaded), samples())]
    assert [row.tokens for row in rows_of(Decoder(loaded, 1), samples())] == together
    assert len({tuple(tokens[:4]) for tokens in together}) == 9
    assert [row.tokens for row in rows_of(Decoder(loaded), samples(seed=1))] != together


def test_prompts_are_read_once_and_finished_rows_leave_at_once():
    loaded, batches = tiny(), []
    loaded.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: batches.append(len(inputs[0]))
    )
    next(stream := Decoder(loaded).generate(samples(2)))
    assert batches == [1, 3, 3, 6, 6, 6]
    list(stream)
    assert batches[6:] == [3, 3, 3]


@pytest.mark.parametrize(("share", "rows"), [(0, 1), (1000, 3)])
def test_larger_weights_allow_a_cpu_larger_batches_up_to_a_limit(share, rows, monkeypatch):
    decoder, batches = Decoder(tiny()), []
    requests = [ask(PROMPTS[0], sampling=WARM, sample=i, max_tokens=2) for i in range(6)]
    one_row = decoder.begin(requests[0]).expected_length * decoder._cache_bytes_per_token()
    monkeypatch.setattr(decoding, "_CPU_CACHE_BYTES", (one_row, 3 * one_row))
    monkeypatch.setattr(decoding, "_CACHE_SHARE", share)
    decoder.loaded.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: batches.append(len(inputs[0]))
    )
    rows_of(decoder, requests)
    assert max(batches) == rows


def test_running_out_of_memory_halves_the_batch_and_repeats_nothing():
    loaded, limit = tiny(), 2
    expected = [row.tokens for row in rows_of(Decoder(loaded), samples())]

    def fail_late(_, arguments, keywords):
        rows, length = keywords["attention_mask"].shape
        if rows > limit and keywords["input_ids"].shape[1] == 1 and length > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")

    loaded.model.register_forward_pre_hook(fail_late, with_kwargs=True)
    decoder = Decoder(loaded)
    assert [row.tokens for row in rows_of(decoder, samples())] == expected
    assert decoder.batch_size == 2
    limit = 0
    with pytest.raises(RequestError, match="Out of memory"):
        rows_of(decoder, samples())


def test_nan_logits_are_an_error():
    loaded = tiny()
    loaded.model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(BackendError, match="NaN"):
        rows_of(Decoder(loaded), [ask()])


def test_the_context_ends_a_response_and_refuses_a_longer_prompt():
    decoder = Decoder(tiny("gpt2", n_positions=32))
    rows = rows_of(decoder, [ask("x" * n, format="raw") for n in (28, 20)])
    assert [(len(row.tokens), row.truncated) for row in rows] == [(4, True), (12, True)]
    with pytest.raises(RequestError, match="context of 32"):
        rows_of(decoder, [ask("x" * 32, format="raw")])


def test_an_observer_steers_and_can_match_the_forward_pass_to_its_rows():
    loaded, latest = tiny(), {}
    loaded.model.lm_head.register_forward_hook(
        lambda _, inputs, output: latest.update(logits=output[:, -1].clone())
    )

    class EvenTokens(Observer):
        def reorder(self, sources):
            latest["logits"] = latest["logits"][sources]

        def rewrite(self, logits, rows):
            assert torch.equal(logits, latest["logits"])
            logits[:, 1::2] = -torch.inf
            return logits

        def observe(self, probabilities, tokens, rows):
            assert probabilities[:, 1::2].sum() == 0
            for row, token in zip(rows, tokens, strict=True):
                row.readings.setdefault("seen", []).append(token)

    for row in rows_of(Decoder(loaded), samples(), EvenTokens):
        assert row.readings["seen"] == row.tokens
        assert not any(token % 2 for token in row.tokens)


def test_a_row_resumed_from_its_own_tokens_ends_as_it_did():
    decoder = Decoder(tiny())
    request = ask(sampling=Sampling(1.0, repetition_penalty=1.5), max_tokens=20)
    [whole] = decoder.generate([request])
    for kept in (0, 1, 12, len(whole.tokens)):
        row = decoder.begin(request)
        for token in whole.tokens[:kept]:
            row.keep(token)
        decoder.resume(row)
        assert row.tokens == whole.tokens


def test_each_system_prompt_is_read_once_however_they_are_mixed():
    loaded, read = tiny(), []
    systems = ["Be brief. " * 25, "Answer at length. " * 15, None]
    prompts = [f"{n}" + " the rain" * (n % 4) for n in range(9)] + ["Why? " * 30]
    requests = [ask(prompt, system, max_tokens=2) for system in systems for prompt in prompts]
    with loaded.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: read.append(inputs[0].flatten().tolist())
    ):
        rows = rows_of(Decoder(loaded), requests)
    text = "".join(loaded.tokenizer.batch_decode(read))
    assert (text.count("Be brief."), text.count("Answer at length.")) == (25, 15)
    assert sum(map(len, read)) < sum(len(row.prompt.tokens) for row in rows) / 3
    for row in rows:
        assert row.tokens == generated_alone(loaded, row)


def test_prompts_that_begin_one_another_get_their_own_logits():
    model, chance = tiny().model, random.Random(0)
    stems = [tuple(chance.choices(range(300), k=150)) for _ in range(2)]
    prompts = [stem[:length] for stem in stems for length in (1, 2, 90, 149, 150)]
    prompts += [(*stems[0][:89], 7), (*stems[1][:100], *stems[0])]
    with torch.inference_mode():
        for batch in (prompts, prompts[::5][:2]):
            alone = torch.cat([model(torch.tensor([p])).logits[:, -1] for p in batch])
            torch.testing.assert_close(ModelRunner(model).prefill(batch), alone, atol=1e-4, rtol=0)


def test_cudnn_attention_is_off_in_the_loop_and_only_there():
    loaded, enabled = tiny(), set()
    loaded.model.register_forward_pre_hook(
        lambda *_: enabled.add(torch.backends.cuda.cudnn_sdp_enabled())
    )
    for _ in Decoder(loaded).generate(samples(2)):
        assert torch.backends.cuda.cudnn_sdp_enabled()
    assert enabled == {False}
