"""The guard's kernel against the PyTorch guard: on a GPU, or under Triton's interpreter."""

import os
import random

import pytest
import torch

from emdash_guard.steering.guard.runner import PENALTY, Guard
from emdash_guard.steering.vocabulary import read_vocabulary
from tests.support.tiny_models import VOCAB_SIZE, tiny_tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
    pytest.skip("needs a GPU, or the interpreter of `make test-vllm`", allow_module_level=True)

from vllm_emdash import guard_rows  # noqa: E402

TOKENIZER = tiny_tokenizer("qwen3")
TEXTS = [
    ("redirect", "The rain—and 10 - 4\n---\n"),
    ("ban", "```\na—b\n```\nthe sun - it"),
    (None, "The rain—and the night -- so"),
    ("redirect", "<think>a—b</think>in 12–3 "),
]


@pytest.fixture(scope="module")
def guard():
    return Guard(read_vocabulary(TOKENIZER), VOCAB_SIZE, DEVICE)


def on_device(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def admitted(guard, slots, prompt):
    rows = guard_rows.GuardRows(guard, 8)
    for slot, (mode, _) in zip(slots, TEXTS, strict=True):
        rows.admit(slot, mode, prompt, len(prompt))
    rows.flush()
    return rows


def test_it_follows_shuffled_rows_as_the_pytorch_guard_does(guard, monkeypatch):
    monkeypatch.setattr(guard_rows, "_BANS_AT_ONCE", 64)  # so that long lists take several turns
    prompt, slots, shuffler = TOKENIZER.encode("user—"), [5, 0, 7, 2], random.Random(0)
    rows = admitted(guard, slots, prompt)
    written = [TOKENIZER.encode(text) for _, text in TEXTS]
    torch.manual_seed(0)
    for step in range(max(map(len, written)) + 1):
        batch = [row for row, tokens in enumerate(written) if step <= len(tokens)]
        shuffler.shuffle(batch)
        states = [
            guard.start(mode, prompt, written[row][:step]) if (mode := TEXTS[row][0]) else guard.off
            for row in batch
        ]
        logits = torch.randn(len(batch), VOCAB_SIZE, device=DEVICE)
        expected = guard.apply(logits.clone(), on_device(states))
        fed = on_device([[prompt[-1], *written[row]][step] for row in batch], torch.int32)
        positions = on_device([len(prompt) - 1 + step] * len(batch))
        rows.apply(logits, on_device([slots[row] for row in batch], torch.int32), fed, positions)
        torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("mode", [None, "redirect"])
def test_any_number_of_tokens_is_avoided_at_the_first_step_alone(guard, mode, monkeypatch):
    monkeypatch.setattr(guard_rows, "_BANS_AT_ONCE", 64)
    rows, tokens = guard_rows.GuardRows(guard, 2), TOKENIZER.encode("user\nThe rain")
    avoided = list(range(100, 250))
    rows.admit(1, mode, tokens, 2, avoided, retries=True)
    rows.flush()
    states = [guard.off] * 2
    if mode:
        first, second = (guard.start(mode, tokens[:2], tokens[2:] + more) for more in ([], [70]))
        states = [guard.retrying(first), second]
    logits = torch.randn(2, VOCAB_SIZE, device=DEVICE)
    expected = guard.apply(logits.clone(), on_device(states))
    expected[0, avoided] -= PENALTY
    for step, row in enumerate(logits):
        rows.apply(row[None], on_device([1]), on_device([70]), on_device([len(tokens) - 1 + step]))
    torch.testing.assert_close(logits, expected)


def test_a_comma_that_was_ruled_out_stays_out(guard):
    rows, tokens = guard_rows.GuardRows(guard, 1), TOKENIZER.encode("user\nThe rain")
    rows.admit(0, "redirect", tokens, 2)
    rows.flush()
    [comma], zero = TOKENIZER.encode(","), on_device([0])
    logits = torch.zeros(2, VOCAB_SIZE, device=DEVICE)
    logits[1, comma] = -torch.inf
    for row in logits:
        rows.apply(row[None], zero, zero, zero)
    assert logits[0, comma] > 0
    assert logits[1, comma] == -torch.inf


@pytest.mark.gpu
def test_a_step_never_waits_for_the_device_and_can_be_captured(guard):
    prompt = TOKENIZER.encode("user")
    rows, slots = admitted(guard, range(4), prompt), on_device([0, 1, 2, 3])
    logits, zeros = torch.zeros(4, VOCAB_SIZE, device=DEVICE), torch.zeros_like(slots)
    rows.apply(logits, slots, zeros, zeros)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows.apply(logits, slots, zeros, zeros)
    torch.cuda.set_sync_debug_mode("error")
    try:
        rows.admit(0, None, prompt, len(prompt))
        rows.flush()
        logits.zero_()
        graph.replay()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    [dash] = TOKENIZER.encode("—")
    assert (logits[:, dash] < 0).tolist() == [False, True, False, True]
