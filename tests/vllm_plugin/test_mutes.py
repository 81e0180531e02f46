"""The per-token mutes, without an engine."""

from contextlib import ExitStack
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from vllm_emdash.buffers import BypassCheck, DialReader, Strengths
from vllm_emdash.experts import ExpertMute, ExpertWeights
from vllm_emdash.neurons import CircuitInstaller, DenseMute, mute_dense, shard_of

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import Circuit, CircuitNeuron
from tests.vllm_plugin.subjects import make_subject

STRENGTHS = (1.0, 0.0, 0.25)
ROWS_EACH = 8


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def laid_out(device="cpu", values=STRENGTHS, strengths=None):
    strengths = strengths or Strengths(4, 64, torch.float32, torch.device(device))
    for slot, strength in enumerate(values):
        strengths.admit(slot, strength)
    strengths.lay_out(np.arange(len(values)), np.full(len(values), ROWS_EACH))
    return strengths


def first_layer(subject):
    return [entry for entry in subject.circuit.neurons if entry.layer == 0]


def run_mlp(subject, hidden):
    output = subject.model.model.layers[0].mlp(hidden[None])
    return (output[0] if isinstance(output, tuple) else output)[0]


def hooked(subject, hidden, values=STRENGTHS):
    """What transformers gives for each group of rows, at that group's strength."""
    parts, circuit = [], Circuit(model="tiny", neurons=first_layer(subject))
    for strength, rows in zip(values, hidden.cpu().split(ROWS_EACH), strict=True):
        with circuit.edit.applied(Layout(subject.model), strength):
            parts.append(run_mlp(subject, rows))
    return torch.cat(parts)


def steered_mlp(subject, strengths):
    """The first layer with the plugin's mute, as a function of hidden states."""
    config, device = subject.model.config, strengths.per_token.device
    mlp = deepcopy(subject.model.model.layers[0].mlp).to(device)
    entries, layout = first_layer(subject), Layout.from_config(config)
    if not layout.shape.experts:
        mute_dense(mlp.down_proj, layout.shape.neurons, entries, strengths.per_token)
        return lambda hidden, _: mlp(hidden)
    rows = ExpertWeights([entry.neuron for entry in entries], layout)
    for name, tensor in load_file(subject.folder / "model.safetensors").items():
        rows.collect(name, tensor)
    router, activation = (mlp.router, "swigluoai") if hasattr(mlp, "router") else (mlp.gate, "silu")
    routing = config.num_experts_per_tok, getattr(config, "norm_topk_prob", True)
    mute = ExpertMute(entries, rows, strengths.per_token, activation, *routing)
    weight, bias = router.weight, getattr(router, "bias", None)
    return lambda hidden, plain: (
        plain + mute(hidden, torch.nn.functional.linear(hidden, weight, bias))
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3", {}),
        ("gpt_oss", {}),
        ("mxfp4", {}),
        ("mixtral", {}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
)
def test_each_token_gets_its_own_strength(kind, settings, tmp_path):
    subject, hidden = make_subject(kind, tmp_path, **settings), 4 * torch.randn(24, 64)
    plain = run_mlp(subject, hidden)
    output = steered_mlp(subject, laid_out())(hidden, plain)
    torch.testing.assert_close(output, hooked(subject, hidden), atol=1e-4, rtol=1e-4)
    assert torch.equal(output[8:16], plain[8:16])
    assert (output[:8] - plain[:8]).abs().max() > 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3", "mxfp4"])
def test_a_compiled_and_captured_layer_follows_later_strengths(kind, tmp_path):
    subject, hidden = make_subject(kind, tmp_path), torch.randn(24, 64)
    strengths, inputs = (
        laid_out("cuda", (0, 0, 0)),
        (hidden.cuda(), run_mlp(subject, hidden).cuda()),
    )
    layer = torch.compile(steered_mlp(subject, strengths), fullgraph=True)
    layer(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(*inputs)
    for values in (STRENGTHS, (0, 1, 1), (0, 0, 0)):
        torch.cuda.set_sync_debug_mode("error")
        try:
            laid_out(values=values, strengths=strengths)
            graph.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        expected = hooked(subject, hidden, values)
        torch.testing.assert_close(output.cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_dial_is_read_ahead_of_the_edit_with_no_wait_for_the_device(device):
    entries = [CircuitNeuron(layer=0, index=at, at_mark=3.0, at_contrast=1.0) for at in (5, 2)]
    strengths = laid_out(device)
    mute = DenseMute(entries, range(8), strengths.per_token)
    dial = DialReader(Circuit(model="tiny", neurons=entries), [mute], strengths.per_token)
    activations, rows = torch.zeros(24, 8, device=device), torch.tensor([7, 23], device=device)
    step = partial(mute, activations)
    with ExitStack() as strictly:
        if device == "cuda":
            compiled, graph = torch.compile(mute, fullgraph=True), torch.cuda.CUDAGraph()
            compiled(activations)
            with torch.cuda.graph(graph):
                compiled(activations)
            step = graph.replay
            torch.cuda.set_sync_debug_mode("error")
            strictly.callback(torch.cuda.set_sync_debug_mode, "default")
        activations.add_(torch.arange(8, device=device))
        step()
        readings = dial.read(rows)
    assert readings.tolist() == [[1.25, 5, 2]] * 2


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_shards_together_equal_the_whole(ranks):
    entries = [CircuitNeuron(layer=0, index=at, clamp=at / 7) for at in (0, 11, 12, 47, 48, 95)]
    strengths, values = laid_out().per_token, torch.randn(24, 96)
    mutes = [DenseMute(entries, shard_of(96, rank, ranks), strengths) for rank in range(ranks)]
    parts = [mute(part) for mute, part in zip(mutes, values.chunk(ranks, -1), strict=True)]
    assert torch.equal(torch.cat(parts, -1), DenseMute(entries, range(96), strengths)(values))
    assert [neuron for mute in mutes for neuron in mute.neurons] == [e.neuron for e in entries]


def test_bfloat16_is_exact_at_both_ends():
    strengths, values = torch.tensor([1.0, 0.0]).bfloat16(), (100 * torch.randn(2, 8)).bfloat16()
    expected = values.clone()
    expected[0, 3] = 0.25
    expected[0, 5] *= -2
    entries = [
        CircuitNeuron(layer=0, index=3, clamp=0.25),
        CircuitNeuron(layer=0, index=5, scale=-2),
    ]
    assert torch.equal(DenseMute(entries, range(8), strengths)(values), expected)


def test_the_buffer_follows_a_batch_that_shrinks_grows_and_reorders():
    strengths = laid_out()
    for slots, counts in [
        ([0], [2]),
        ([0, 1, 2], [8, 8, 9]),
        ([2, 1], [1, 1]),
        ([2, 1, 0], [1] * 3),
    ]:
        strengths.lay_out(np.array(slots), np.array(counts))
        expected = np.repeat(np.array(STRENGTHS)[slots], counts)
        assert strengths.per_token[: len(expected)].tolist() == expected.tolist()


def test_a_chunk_of_a_step_gets_its_own_tokens_strengths(tmp_path):
    subject, hidden, scores = (
        make_subject("mixtral", tmp_path),
        torch.randn(24, 64),
        torch.randn(24, 4),
    )
    rows = ExpertWeights(subject.circuit.addresses, Layout(subject.model))
    for name, tensor in load_file(subject.folder / "model.safetensors").items():
        rows.collect(name, tensor)
    mute = ExpertMute(first_layer(subject), rows, laid_out().per_token, "silu", 2, True)
    chunks = enumerate(zip(hidden.chunk(2), scores.chunk(2), strict=True))
    torch.testing.assert_close(
        torch.cat([mute(*both, n) for n, both in chunks]), mute(hidden, scores)
    )


def test_an_mlp_that_bypasses_its_projection_is_refused(tmp_path):
    subject = make_subject("qwen3", tmp_path)
    mlp = subject.model.model.layers[0].mlp
    mlp.forward = lambda hidden: mlp.up_proj(hidden) @ mlp.down_proj.weight.T
    installer = CircuitInstaller(subject.circuit, subject.model.config, range(2), always_on=False)
    installer.locate(subject.model)
    with pytest.raises(SteeringError, match=r"bypasses.*--always-on"):
        installer.finish(torch.zeros(4))


def test_a_kind_of_step_is_checked_once_and_again_after_graphs_are_captured():
    mute = DenseMute([CircuitNeuron(layer=4, index=1)], range(8), laid_out().per_token)
    check = BypassCheck([mute], "")
    check.before_step("decode", 3)
    mute(torch.ones(3, 8))
    check.before_step("decode", 3)
    check.after_step()
    check.before_capture()
    check.before_step("decode", 3)
    # A pipeline stage that does not sample finds out as its next step begins.
    with pytest.raises(SteeringError, match="layer 4, which got 0 of a step's 3"):
        check.before_step("prefill", 9)


def test_an_mlp_that_the_served_model_lacks_is_refused(tmp_path):
    subject = make_subject("qwen3", tmp_path)
    installer = CircuitInstaller(subject.circuit, subject.model.config, range(2), always_on=False)
    del subject.model.model.layers[1].mlp.down_proj
    with pytest.raises(SteeringError, match=r"like model\.layers\.1\.mlp\.down_proj, .* has 0"):
        installer.locate(subject.model)


def test_experts_that_never_came_by_are_refused(tmp_path):
    subject = make_subject("gpt_oss", tmp_path)
    rows = ExpertWeights(subject.circuit.addresses, Layout(subject.model))
    with pytest.raises(SteeringError, match="L0 E0 N0 was not steered"):
        rows.of(Neuron(0, 0, 0))


def test_experts_in_another_quantisation_are_refused(tmp_path):
    subject = make_subject("qwen3_moe", tmp_path)
    subject.model.config.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(SteeringError, match="quantised with fp8"):
        CircuitInstaller(subject.circuit, subject.model.config, range(2), always_on=True)
