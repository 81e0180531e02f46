import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.hooks import Reader, dial_reading, steer
from emdash_guard.steering.recording import record
from tests.support.tiny_models import ARCHITECTURES, EXPERTS, tiny_model

TOKENS = torch.randint(300, (2, 12), generator=torch.Generator().manual_seed(0))
EVERYWHERE = torch.ones_like(TOKENS, dtype=torch.bool)


@pytest.fixture(scope="module", params=[*ARCHITECTURES, "gemma3"])
def model(request):
    return tiny_model(request.param).requires_grad_(False)


def chosen(neurons):
    places = [(1, 5, 2), (0, 3, 1), (1, 30, 0)]
    return [Neuron(layer, i, e if neurons.shape.experts else None) for layer, i, e in places]


def logits(model):
    return model(TOKENS.to(model.device)).logits


def outgoing_weights(model, neuron):
    """The neuron's slice of the down projection, found without the code under test."""
    [mlp] = [
        module
        for name, module in model.named_modules()
        if name.endswith(f".{neuron.layer}.mlp") and "vision" not in name
    ]
    match model.config.model_type:
        case "gpt2":
            return mlp.c_proj.weight[neuron.index]
        case "gpt_oss":
            return mlp.experts.down_proj[neuron.expert, neuron.index]
        case "qwen3_moe":
            return mlp.experts.down_proj[neuron.expert, :, neuron.index]
    return mlp.down_proj.weight[:, neuron.index]


def scaled_copy(model, neurons, factor):
    edited = copy.deepcopy(model)
    for neuron in neurons:
        outgoing_weights(edited, neuron).mul_(factor)
    return edited


@pytest.mark.parametrize(("kind", "value", "strength", "factor"), [
    ("clamps", 0, 1, 0), ("clamps", 0, 0.25, 0.75), ("scales", 3, 0.5, 2)
])  # fmt: skip
def test_steering_equals_editing_the_weights(model, kind, value, strength, factor):
    neurons, before = Layout(model), logits(model)
    with steer(neurons, **{kind: dict.fromkeys(chosen(neurons), value)}, strength=strength):
        steered = logits(model)
    edited = logits(scaled_copy(model, chosen(neurons), factor))
    torch.testing.assert_close(steered, edited, atol=2e-5, rtol=0)
    assert (steered - before).abs().max() > 0.01
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("architecture", EXPERTS)
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_every_experts_implementation_is_steered(architecture, implementation):
    model = tiny_model(architecture).requires_grad_(False)
    model.set_experts_implementation(implementation)
    neurons = Layout(model)
    with steer(neurons, dict.fromkeys(chosen(neurons), 0)):
        steered = logits(model)
    edited = logits(scaled_copy(model, chosen(neurons), 0))
    torch.testing.assert_close(steered, edited, atol=2e-5, rtol=0)


def test_the_reader_agrees_with_the_recording_and_sees_past_a_clamp(model):
    neurons = Layout(model)
    read = chosen(neurons)
    with record(neurons, EVERYWHERE) as recording:
        logits(model)
    layers = [found.totals(torch.arange(24), 24) for found in recording.activations()]
    expected = torch.stack([layers[n.layer][:, n.expert or 0, n.index] for n in read], -1)
    with steer(neurons, {read[0]: 9.0}), Reader(neurons, read) as reader:
        logits(model)
    torch.testing.assert_close(reader.activations(), expected.view(2, 12, 3))
    assert expected.abs().amax(0).min() > 0


def test_attribution_matches_finite_differences_per_sequence(model):
    def scores(network):
        return logits(network)[:, -3:].log_softmax(-1)[..., 7].sum(-1)

    neurons = Layout(model)
    with record(neurons, EVERYWHERE, gradients=True) as recording:
        scalar = scores(model).sum()
    sequences = EVERYWHERE.nonzero()[:, 0]
    layers = [found.totals(sequences, 2) for found in recording.attributions(scalar)]
    for neuron in chosen(neurons):
        up, down = (scores(scaled_copy(model, [neuron], factor)) for factor in (1.01, 0.99))
        found = layers[neuron.layer][:, neuron.expert or 0, neuron.index]
        torch.testing.assert_close(found, (up - down) / 0.02, atol=4e-4, rtol=0.01)
    assert layers[0].abs().max() > 0.05


def test_recording_keeps_only_the_chosen_positions(model):
    neurons, where = Layout(model), TOKENS % 3 == 0
    with record(neurons, where) as recording, Reader(neurons, chosen(neurons)) as reader:
        logits(model)
    first = chosen(neurons)[0]
    total = list(recording.activations())[1].squared().total()[first.expert or 0, first.index]
    torch.testing.assert_close(total, reader.activations()[where][:, 0].square().sum())


def test_push_is_the_direct_effect_on_the_two_logits(model):
    """With no mean square to speak of, a norm is linear, so the model's own modules give push."""
    neurons = Layout(model)
    neuron = chosen(neurons)[0]
    written = outgoing_weights(model, neuron)
    norms = [neurons.decoder.ln_f if hasattr(neurons.decoder, "ln_f") else neurons.decoder.norm]
    if neurons.shape.architecture in ("gemma2", "gemma3_text"):
        norms.insert(0, neurons.decoder.layers[neuron.layer].post_feedforward_layernorm)
    for norm in norms:
        epsilon = getattr(norm, "eps", None) or norm.variance_epsilon
        slope = torch.autograd.functional.jvp(norm, torch.zeros(64), written)[1]
        written = slope * epsilon**0.5
    effect = model.get_output_embeddings()(written)
    push = neurons.push([1, 2], [3])[neuron.layer, neuron.expert or 0, neuron.index]
    torch.testing.assert_close(push, effect[[1, 2]].mean() - effect[3], atol=1e-5, rtol=1e-3)


def test_a_hook_that_does_not_fire_is_an_error():
    model = tiny_model("llama")
    neurons = Layout(model)
    with pytest.raises(SteeringError, match="did not fire"), steer(neurons, {Neuron(1, 0): 0}):
        logits(tiny_model("llama"))
    model.model.layers[1].mlp.forward = lambda hidden: hidden
    with pytest.raises(SteeringError, match="did not fire"), steer(neurons, {Neuron(1, 0): 0}):
        pytest.fail(f"an unsteered pass returned {logits(model).shape}")


@pytest.mark.parametrize("strength", [-0.1, 1.1, float("nan")])
def test_strength_stays_between_off_and_full(strength):
    neurons = Layout(tiny_model("llama"))
    with pytest.raises(SteeringError, match="strength"), steer(neurons, strength=strength):
        pass


def test_packed_experts_are_refused_with_the_fix():
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    model = tiny_model("gpt_oss")
    model.model.layers[0].mlp.experts = Mxfp4GptOssExperts(model.config)
    with pytest.raises(SteeringError, match="dequantize=True"):
        Layout(model)


def test_an_unmerged_adapter_is_not_mistaken_for_its_base():
    adapted = get_peft_model(tiny_model("llama"), LoraConfig(target_modules=["down_proj"]))
    with pytest.raises(SteeringError, match="unmerged"):
        Layout(adapted).push([1], [2])


def test_the_dial_runs_from_contrast_to_mark_for_brakes_too():
    accelerator = {"layer": 0, "index": 0, "at_mark": 5, "at_contrast": 1}
    brake = {"layer": 0, "index": 1, "at_mark": -20, "at_contrast": 6}
    circuit = Circuit(model="m", neurons=[accelerator, brake, {"layer": 0, "index": 2}])
    readings = dial_reading(circuit, torch.tensor([[1, 6, 9], [5, -20, 9], [5, 6, 9]]))
    assert readings.tolist() == pytest.approx([0, 1, 0.5])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_steering_in_bfloat16_on_a_gpu(model):
    model = copy.deepcopy(model).to("cuda", torch.bfloat16)
    neurons = Layout(model)
    last = chosen(neurons)[0]
    with steer(neurons, {last: 0}):
        steered = logits(model)
    torch.testing.assert_close(steered, logits(scaled_copy(model, [last], 0)), atol=0.1, rtol=0)
