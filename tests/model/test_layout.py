"""Finding the neurons of a model, and refusing a model in which they cannot be proved."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

from emdash_guard.errors import SteeringError
from emdash_guard.measuring.contrast import measure_push
from emdash_guard.measuring.replay import record
from emdash_guard.model.layout import Layout, shape_of
from emdash_guard.model.shape import ModelShape, Neuron
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.export import WeightEdits
from emdash_guard.steering.hooks import Reader
from tests.support import family_checks as checks
from tests.support.tiny_models import save_tiny_model, tiny_model

FAMILIES = [
    "smollm3",
    "qwen2",
    "qwen3_5",  # 1 + weight in its norms, linear attention, and a multimodal wrapper
    "olmo2",  # a norm after the MLP
    "gemma4",  # a second, smaller MLP in each block
    "glm4",
    "granite",  # multipliers
    "opt",  # no module for its MLP
    "nemotron_h",  # layers with no MLP, and experts with no gate
    "deepseek_v3",  # a dense layer, then shared and routed experts
    "llama4",  # routing weights on the experts' inputs
    "mixtral",  # other names in the checkpoint than in the model
]
MIXED = ModelShape.of("mixed", 8, 2, [(10, 0), (0, 0), (3, 4)])


@pytest.mark.parametrize("family", FAMILIES)
def test_hooks_match_the_export_and_push_matches_differences(family, tmp_path):
    source = save_tiny_model(family, tmp_path / "source")
    layout = Layout(checks.load(source))
    assert layout.shape == shape_of(AutoConfig.from_pretrained(source))
    assert checks.export_error(layout, source, tmp_path / "out") < checks.EXPORT_TOLERANCE
    error, cosine = checks.push_errors(layout)
    assert error < checks.PUSH_TOLERANCE
    assert cosine > checks.LEAST_COSINE


def test_the_checks_catch_a_norm_that_is_read_wrongly(monkeypatch):
    layout = Layout(tiny_model("olmo2").requires_grad_(False))
    without_norms = tiny_model("olmo2")
    for block in without_norms.model.layers:
        block.post_feedforward_layernorm = torch.nn.Identity()
    naive = Layout(without_norms)
    monkeypatch.setattr(checks, "measure_push", lambda _, *rest: measure_push(naive, *rest))
    assert checks.push_errors(layout)[0] > checks.PUSH_TOLERANCE


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_push_is_the_published_product_where_that_applies(dtype):
    model = tiny_model("llama").to(dtype)
    head, scale = model.lm_head.weight.float(), model.model.norm.weight.float()
    readout = (head[[1, 2]].mean(0) - head[3]) * scale
    published = torch.cat([readout @ b.mlp.down_proj.weight.float() for b in model.model.layers])
    with torch.inference_mode():
        push = measure_push(Layout(model), [5, 6, 7], [1, 2], [3])
    assert (push - published).norm() / published.norm() < (1e-4 if dtype is torch.float32 else 0.02)


@pytest.mark.parametrize("family", ["llama4_text", "deepseek_v3"])
def test_attribution_matches_differences_in_shared_and_routed_experts(family):
    layout = Layout(tiny_model(family).requires_grad_(False))

    def score():
        return checks.logits(layout.model).log_softmax(-1)[..., 7].sum()

    with record(layout, torch.ones_like(checks.TOKENS), gradients=True) as recording:
        scalar = score()
    values = torch.cat([part.total() for part in recording.attributions(scalar)])
    for neuron in checks.busiest_neurons(layout)[-2:]:
        with Edit(scales={neuron: 1.01}).applied(layout):
            up = score()
        with Edit(scales={neuron: 0.99}).applied(layout):
            slope = (up - score()).item() / 0.02
        assert values[layout.shape.position(neuron)].item() == pytest.approx(
            slope, rel=0.02, abs=2e-3
        )


@pytest.mark.parametrize("family", ["opt", "gemma3n_text", "qwen2_moe"])
def test_readings_come_by_sequence_however_a_layer_holds_them(family):
    layout = Layout(tiny_model(family).requires_grad_(False))
    with Reader(layout, checks.busiest_neurons(layout)) as reader:
        checks.logits(layout.model)
        both = reader.activations()
        checks.logits(layout.model, checks.TOKENS[1:])
    torch.testing.assert_close(reader.activations(), both[1:], atol=1e-3, rtol=1e-3)


def test_a_clamp_is_scaled_to_the_models_own_activation(tmp_path):
    source = save_tiny_model("persimmon", tmp_path / "source")  # squares its activations
    error = checks.clamp_error(Layout(checks.load(source)), source, tmp_path / "out")
    assert error < checks.EXPORT_TOLERANCE


def test_a_draft_head_with_the_same_ending_is_not_edited():
    edits = WeightEdits(Edit({Neuron(0, 1): 0}), tiny_model("qwen3_5").config)
    assert edits.touches("model.language_model.layers.0.mlp.down_proj.weight")
    assert not edits.touches("mtp.layers.0.mlp.down_proj.weight")


def test_an_mlp_as_wide_as_the_stream_is_still_found():
    layout = Layout(tiny_model("llama", intermediate_size=64))
    assert layout.names[layout.mlps[1].module] == "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_the_proof_leaves_a_model_in_training_as_it_was(family):
    model = tiny_model(family).bfloat16().train()
    model.lm_head.eval()
    modes, random = [module.training for module in model.modules()], torch.get_rng_state()
    layout = Layout(model)
    with Edit({layout.shape.neuron_at(0): 30.0}).applied(layout):
        assert Layout(model).shape == layout.shape
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def bypass(model):
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda hidden: mlp.up_proj(hidden) @ mlp.down_proj.weight.T


def rescale(model):
    down = model.model.layers[1].mlp.down_proj
    down.forward = lambda values: 2 * values @ down.weight.T


def share(model):
    first, second = (block.mlp.down_proj for block in model.model.layers)
    second.weight = first.weight


def pack(model):
    model.model.layers[0].mlp.experts = Mxfp4GptOssExperts(model.config)


def other_activation(model):
    model.set_experts_implementation("eager")
    model.model.layers[1].mlp.experts._apply_gate = lambda rows: rows.chunk(2, -1)[0]


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        ("mamba", None, "'mamba' model: no layer has an MLP"),
        ("llama", bypass, r"layers\.1\.mlp\.down_proj runs 0 times"),
        ("llama", rescale, "does not compute what its weights imply"),
        ("llama", share, "shares its MLP's weights"),
        ("qwen3_moe", other_activation, "does not compute what its weights imply"),
        ("gpt_oss", pack, "dequantize=True"),
    ],
)
def test_what_cannot_be_proved_is_refused_with_the_reason(family, change, reason):
    model = tiny_model(family)
    if change:
        change(model)
    with pytest.raises(SteeringError, match=reason):
        Layout(model)


def test_a_model_that_writes_no_text_is_refused():
    with pytest.raises(SteeringError, match="cannot build this 'vit' model"):
        shape_of(AutoConfig.for_model("vit"))


def test_an_unmerged_adapter_is_steered_but_not_mistaken_for_its_base():
    settings = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(tiny_model("llama"), settings)
    layout, before = Layout(adapted), checks.logits(adapted)
    with Edit({Neuron(1, 5): 9.0}).applied(layout):
        assert (checks.logits(adapted) - before).abs().max() > 0.1
    with pytest.raises(SteeringError, match="unmerged"):
        measure_push(layout, [5, 6], [1], [2])


def test_every_position_names_one_neuron():
    neurons = [MIXED.neuron_at(position) for position in range(MIXED.size)]
    assert [str(neurons[at]) for at in (9, 10, 13, 20)] == [
        "L0 N9",
        "L2 N0",
        "L2 E0 N0",
        "L2 E1 N3",
    ]
    assert list(map(MIXED.position, neurons)) == list(range(21))
    assert ModelShape.model_validate(MIXED.model_dump(mode="json")) == MIXED


@pytest.mark.parametrize(
    ("neuron", "problem"),
    [
        (Neuron(1, 0), "no MLP"),
        (Neuron(0, 0, 0), "names an expert"),
        (Neuron(2, 3), "out of range"),
    ],
)
def test_a_neuron_that_its_layer_lacks_is_refused(neuron, problem):
    with pytest.raises(SteeringError, match=problem):
        MIXED.mlp_of(neuron)


@pytest.mark.parametrize(
    ("family", "released"),
    [
        ("gpt2", ("gpt2", 12, 768, 3072, None)),
        ("gemma3", ("gemma3_text", 26, 2304, 9216, None)),
        ("gpt_oss", ("gpt_oss", 36, 2880, 2880, 128)),
        ("qwen3_moe", ("qwen3_moe", 24, 2048, 768, 128)),
    ],
)
def test_even_layers_keep_the_shape_that_circuits_have_stored(family, released):
    shape = shape_of(AutoConfig.for_model(family))
    assert tuple(shape.model_dump().values()) == (*released, None, None)
