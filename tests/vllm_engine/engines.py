"""Starting the real engine in this process, and holding its logprobs against transformers'."""

import gc
import random
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest

from emdash_guard.backends.vllm.launch import STATUS_METHOD, engine_arguments
from emdash_guard.steering.steering import Steering
from emdash_guard.steering.vocabulary import read_vocabulary

TOLERANCE = 1e-3
SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
    "block_size": 32,
    "num_gpu_blocks_override": 64,
    "logprobs_mode": "processed_logprobs",
    "disable_log_stats": False,
}


@dataclass
class Ask:
    prompt: list
    strength: float = 1.0
    guard: str | None = None
    tokens: int = 4
    bias: dict = field(default_factory=dict)
    salt: str | None = None
    dial: str = "off"
    top: int | None = 8
    """How many logprobs it asks for."""
    adapter: str | None = None

    @property
    def arguments(self):
        return {"emdash_circuit": self.strength, "emdash_guard": self.guard or "off"} | (
            {"emdash_dial": self.dial} if self.dial != "off" else {}
        )


def prompt(length, seed):
    return random.Random(seed).choices(range(33, 90), k=length)


@contextmanager
def engine(subject, always_on=False, circuit=None, dial=None, words=(), merged=None, **options):
    steering = Steering(circuit or subject.circuit, always_on=always_on, dial=dial, words=words)
    with ExitStack() as ending:
        ending.callback(gc.collect, 2)  # the stand-ins skip vLLM's own full collections
        # Even an engine that failed to start leaves its process groups behind.
        ending.callback(cleanup_dist_env_and_memory)
        ending.callback(torch.compiler.reset)
        llm = LLM(str(subject.folder), **SMALL | engine_arguments(steering, merged) | options)
        ending.callback(llm.llm_engine.engine_core.shutdown)
        llm.adapters = {
            name: LoRARequest(name, number, str(adapted.folder))
            for number, (name, adapted) in enumerate(subject.adapters.items(), 1)
        }
        yield llm


def workers(llm):
    return llm.collective_rpc(STATUS_METHOD)


def generate(llm, asks):
    prompts = [{"prompt_token_ids": ask.prompt, "cache_salt": ask.salt} for ask in asks]
    settings = [
        SamplingParams(
            temperature=0,
            max_tokens=ask.tokens,
            ignore_eos=True,
            logprobs=ask.top,
            logit_bias=ask.bias or None,
            extra_args=ask.arguments,
        )
        for ask in asks
    ]
    adapters = [ask.adapter and llm.adapters[ask.adapter] for ask in asks]
    return llm.generate(prompts, settings, lora_request=adapters, use_tqdm=False)


def error(subject, ask, written, steps, **otherwise):
    """The largest gap from transformers. `steps` map each step's top tokens to their logprobs."""
    how = {"strength": ask.strength, "guard": ask.guard, "bias": ask.bias} | otherwise
    expected = subject.under(ask.adapter).logprobs(ask.prompt, written, **how)
    assert len(steps) == len(written) == ask.tokens
    return max(
        abs(logprob - row[token].item())
        for row, step in zip(expected, steps, strict=True)
        for token, logprob in step.items()
        if logprob > -1000  # a banned token's own value is too large for float32 to hold to 1e-3
    )


def output_error(subject, ask, output, **otherwise):
    [result] = output.outputs
    steps = [{token: entry.logprob for token, entry in step.items()} for step in result.logprobs]
    return error(subject, ask, list(result.token_ids), steps, **otherwise)


def assert_readings(subject, ask, written, readings):
    if ask.dial == "off":
        assert not readings
        return
    subject = subject.under(ask.adapter)
    assert [reading["id"] for reading in readings] == written
    dial, activations = subject.readings(ask.prompt, written, ask.strength)
    assert dial.std() > 10 * TOLERANCE or len(written) == 1
    assert [reading["dial"] for reading in readings] == pytest.approx(dial.tolist(), abs=TOLERANCE)
    if ask.dial == "full":
        found = torch.tensor([list(reading["activations"].values()) for reading in readings])
        torch.testing.assert_close(found, activations, atol=TOLERANCE, rtol=0)
        own = subject.logprobs(ask.prompt, written, ask.strength).exp()
        marks = read_vocabulary(subject.tokenizer).marker_tokens("em_dash")
        for reading, row in zip(readings, own, strict=True):
            found = (
                reading["probability"],
                reading["p_mark"],
                reading["alternatives"][0]["probability"],
            )
            expected = torch.stack([row[reading["id"]], row[marks].sum(), row.max()])
            assert found == pytest.approx(expected.tolist(), abs=TOLERANCE)
    else:
        assert readings[0].keys() == {"choice", "id", "text", "phase", "dial"}


def with_dials(asks):
    return [replace(ask, dial=dial) for ask, dial in zip(asks, cycle(["full", "off", "on"]))]


def assert_matches(subject, llm, asks):
    """Each response is what its own steering gives, and measurably not what the opposite gives."""
    outputs = generate(llm, asks)
    for ask, output in zip(asks, outputs, strict=True):
        assert output_error(subject, ask, output) < TOLERANCE
        opposite = 0.0 if ask.strength else 1.0
        assert output_error(subject, ask, output, strength=opposite) > 10 * TOLERANCE
        assert_readings(subject, ask, list(output.outputs[0].token_ids), output.emdash)
    return outputs


def mixed_batch(subject, seed=0):
    """More requests than slots, with prompts longer than a step's budget among short ones."""
    dash = {subject.tokenizer.convert_tokens_to_ids(subject.tokenizer.tokenize("—")[0]): 6.0}
    return [
        Ask(prompt(70, seed), 1.0),
        Ask(prompt(5, seed + 1), 0.0, tokens=2),
        Ask(prompt(9, seed + 2), 0.5, "redirect", bias=dash, tokens=6),
        Ask(prompt(55, seed + 3), 0.0, "ban", bias=dash),
        Ask(prompt(3, seed + 4), 1.0, bias=dash),
        Ask(prompt(12, seed + 5), 0.0),
    ]
