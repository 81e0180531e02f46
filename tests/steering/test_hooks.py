import copy

import pytest
import torch

from emdash_guard.errors import SteeringError
from emdash_guard.measuring.replay import record
from emdash_guard.model.layout import Layout
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.hooks import Reader, dial_reading
from tests.support.tiny_models import ARCHITECTURES, EXPERTS, tiny_model

TOKENS = torch.randint(300, (2, 12), generator=torch.Generator().manual_seed(0))
EVERYWHERE = torch.ones_like(TOKENS, dtype=torch.bool)


@pytest.fixture(scope="module", params=[*ARCHITECTURES, "gemma3"])
def model(request):
    return tiny_model(request.param).requires_grad_(False)


def chosen(layout):
    places = [(1, 5, 2), (0, 3, 1), (1, 30, 0)]
    return [Neuron(layer, i, e if layout.shape.experts else None) for layer, i, e in places]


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
    layout, before = Layout(model), logits(model)
    with Edit(**{kind: dict.fromkeys(chosen(layout), value)}).applied(layout, strength):
        steered = logits(model)
    edited = logits(scaled_copy(model, chosen(layout), factor))
    torch.testing.assert_close(steered, edited, atol=2e-5, rtol=0)
    assert (steered - before).abs().max() > 0.01
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("architecture", EXPERTS)
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_every_experts_implementation_is_steered(architecture, implementation):
    model = tiny_model(architecture).requires_grad_(False)
    model.set_experts_implementation(implementation)
    layout = Layout(model)
    with Edit(dict.fromkeys(chosen(layout), 0)).applied(layout):
        steered = logits(model)
    edited = logits(scaled_copy(model, chosen(layout), 0))
    torch.testing.assert_close(steered, edited, atol=2e-5, rtol=0)


def test_the_reader_agrees_with_the_recording_and_sees_past_a_clamp(model):
    layout = Layout(model)
    read = chosen(layout)
    with record(layout, EVERYWHERE) as recording:
        logits(model)
    values = torch.cat([found.totals(torch.arange(24), 24) for found in recording.activations()], 1)
    expected = torch.stack([values[:, layout.shape.position(n)] for n in read], -1)
    with Edit({read[0]: 9.0}).applied(layout), Reader(layout, read) as reader:
        logits(model)
    torch.testing.assert_close(reader.activations(), expected.view(2, 12, 3))
    assert expected.abs().amax(0).min() > 0


def test_attribution_matches_finite_differences_per_sequence(model):
    def scores(network):
        return logits(network)[:, -3:].log_softmax(-1)[..., 7].sum(-1)

    layout = Layout(model)
    with record(layout, EVERYWHERE, gradients=True) as recording:
        scalar = scores(model).sum()
    sequences = EVERYWHERE.nonzero()[:, 0]
    values = torch.cat([found.totals(sequences, 2) for found in recording.attributions(scalar)], 1)
    for neuron in chosen(layout):
        up, down = (scores(scaled_copy(model, [neuron], factor)) for factor in (1.01, 0.99))
        found = values[:, layout.shape.position(neuron)]
        torch.testing.assert_close(found, (up - down) / 0.02, atol=4e-4, rtol=0.01)
    assert values.abs().max() > 0.05


def test_recording_keeps_only_the_chosen_positions(model):
    layout, where = Layout(model), TOKENS % 3 == 0
    with record(layout, where) as recording, Reader(layout, chosen(layout)) as reader:
        logits(model)
    first = chosen(layout)[0]
    totals = torch.cat([found.total() for found in recording.activations()])
    total = totals[layout.shape.position(first)]
    torch.testing.assert_close(total, reader.activations()[where][:, 0].sum())


def test_a_hook_that_does_not_fire_is_an_error():
    model = tiny_model("llama")
    layout = Layout(model)
    with (
        pytest.raises(SteeringError, match="did not fire"),
        Edit({Neuron(1, 0): 0}).applied(layout),
    ):
        logits(tiny_model("llama"))
    with Edit({Neuron(1, 0): 0}).applied(layout):
        logits(model)
        model.model.layers[1].mlp.forward = lambda hidden: hidden
        with pytest.raises(SteeringError, match="did not fire"):
            logits(model)


@pytest.mark.parametrize("strength", [-0.1, 1.1, float("nan")])
def test_strength_stays_between_off_and_full(strength):
    layout = Layout(tiny_model("llama"))
    with pytest.raises(SteeringError, match="strength"), Edit().applied(layout, strength):
        pass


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
    layout = Layout(model)
    last = chosen(layout)[0]
    with Edit({last: 0}).applied(layout):
        steered = logits(model)
    torch.testing.assert_close(steered, logits(scaled_copy(model, [last], 0)), atol=0.1, rtol=0)
