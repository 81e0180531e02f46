"""Replays, gradients and damage, against plain forward passes of tiny random models."""

import pytest
import torch
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM

from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.replay import (
    Excerpt,
    ScaleGradients,
    damage_probe,
    lowest_replayed,
    replays,
)
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model.loading import LoadedModel
from emdash_guard.steering.edit import Edit
from tests.support.family_checks import busiest_neurons
from tests.support.tiny_models import ARCHITECTURES, save_tiny_model, tiny_model, tiny_tokenizer

TOKENS = torch.randint(300, (3, 20), generator=torch.Generator().manual_seed(0)).tolist()
EXCERPTS = [Excerpt(t, range(3 + 4 * n, 19 - n)) for n, t in enumerate(TOKENS)]


def studied_model(architecture):
    return StudiedModel(LoadedModel(tiny_model(architecture), tiny_tokenizer(architecture), ""))


def plain(studied, excerpt):
    return studied.loaded.model(torch.tensor([excerpt.tokens])).logits[0, list(excerpt.positions)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_replay_of_the_top_layer_gives_the_whole_models_logits(architecture):
    studied = studied_model(architecture)
    top = studied.layout.shape.layers - 1
    assert lowest_replayed(studied, top) == top
    [replay] = replays(studied, EXCERPTS, top)
    unsteered, ran = replay.logits(), []
    # What the last layer's neurons write reaches no key or value, so the kept context is exact.
    with Edit(scales={busiest_neurons(studied.layout)[-1]: -1}).applied(studied.layout):
        expected = torch.cat([plain(studied, excerpt) for excerpt in replay.excerpts])
        with studied.layout.mlps[0].module.register_forward_hook(lambda *_: ran.append(1)):
            torch.testing.assert_close(replay.logits(), expected, atol=1e-4, rtol=1e-4)
    assert not ran
    assert (expected - unsteered).abs().max() > 0.001
    torch.testing.assert_close(replay.logits(), unsteered)


def test_a_layer_that_attends_to_an_image_keeps_no_context(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model("mllama", tmp_path))
    studied = StudiedModel(LoadedModel(model, tiny_tokenizer(), ""))
    [replay] = replays(studied, EXCERPTS)
    expected = torch.cat([plain(studied, excerpt) for excerpt in replay.excerpts])
    torch.testing.assert_close(replay.logits(), expected, atol=1e-4, rtol=1e-4)


def test_a_model_whose_layers_share_more_than_the_stream_is_replayed_whole():
    studied, shared = studied_model("llama"), []
    first, last = (mlp.module for mlp in studied.layout.mlps)
    first.register_forward_hook(lambda _, __, output: shared.append(output))
    last.register_forward_hook(lambda _, __, output: output + shared.pop())
    assert lowest_replayed(studied, 1) == 0


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("scale", [1.0, 0.0])
def test_a_gradient_is_the_change_with_a_neurons_scale_even_where_it_is_muted(architecture, scale):
    studied = studied_model(architecture)
    neurons = busiest_neurons(studied.layout)[::-1]
    [replay] = replays(studied, [Excerpt(tokens, range(19)) for tokens in TOKENS])

    choice = MarkChoice(studied, BUILT_IN["em_dash"])

    def figure():
        return choice.log_odds(replay.logits()).double().sum()

    def at(neuron, nudge):
        with Edit(scales=dict.fromkeys(neurons, scale) | {neuron: scale + nudge}).applied(
            studied.layout
        ):
            return figure().item()

    with Edit(scales=dict.fromkeys(neurons, scale)).applied(studied.layout):
        gradients = ScaleGradients(studied, neurons).of(figure, replay.where).sum(0).tolist()
    measured = [(at(neuron, 0.002) - at(neuron, -0.002)) / 0.004 for neuron in neurons]
    assert gradients == pytest.approx(measured, rel=0.05, abs=0.01)


def test_the_probes_squared_gradient_estimates_the_kl():
    studied, generator = studied_model("llama"), torch.Generator().manual_seed(0)
    before = torch.randn(512, generator=generator).mul(2).repeat(4000, 1)
    change = torch.randn(512, generator=generator) / 20
    written = before.softmax(-1).multinomial(1, generator=generator)[:, 0]
    scales = torch.zeros(len(before), 1, requires_grad=True)
    probe = damage_probe(studied, before + scales * change, written, generator)
    [gradients] = torch.autograd.grad(probe, scales)
    logs = [(before[0] + shift).log_softmax(-1) for shift in (change, 0)]
    kl = kl_div(*logs, reduction="sum", log_target=True)
    assert gradients.square().mean().item() / 2 == pytest.approx(kl.item(), rel=0.15)
