"""Divergence and rounding, against plain forward passes of tiny random models."""

import math
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from emdash_guard.errors import InputError
from emdash_guard.harm.divergence import ROUNDINGS, Budget, DamageMeter, round_to, rounded_weights
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.marker import custom_marker
from emdash_guard.measuring.corpus import TextSample
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Marks, Transcript, inside_marks
from emdash_guard.model.loading import LoadedModel, load_model
from emdash_guard.model.request import Request
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.edit import Edit
from tests.support.family_checks import busiest_neurons
from tests.support.tiny_models import ARCHITECTURES, tiny_model, tiny_tokenizer

TEXT = [
    TextSample(kind, f"{kind} {number}: the rain, and the sun in the night. " * 2)
    for kind in ("one", "other")
    for number in range(3)
]


def studied_model(architecture="llama", markers=(BUILT_IN["em_dash"],), model=None):
    model = model or tiny_model(architecture)
    return StudiedModel(LoadedModel(model, tiny_tokenizer(architecture), ""), markers)


def meter_of(studied, text=TEXT, **options):
    meter = DamageMeter(studied, **options)
    meter.add(text)
    return meter


@torch.no_grad()
def log_probabilities(studied):
    rows = (torch.tensor([studied.loaded.tokenizer.encode(each.text)]) for each in TEXT)
    return torch.cat([studied.loaded.model(row).logits[0, :-1] for row in rows]).log_softmax(-1)


def with_lower_logits(studied, tokens):
    other = studied_model(markers=studied.markers, model=deepcopy(studied.loaded.model))
    lift = torch.zeros(512).index_fill(0, torch.tensor(tokens), -5.0)
    other.loaded.model.lm_head.register_forward_hook(lambda _, __, logits: logits + lift)
    return other


def test_damage_is_the_change_in_the_models_own_loss_by_kind_and_by_token():
    studied = studied_model()
    model, edit = studied.loaded.model, Edit(scales={busiest_neurons(studied.layout)[-1]: 9})

    def loss(kind):
        rows = [torch.tensor([studied.loaded.tokenizer.encode(t.text)]) for t in TEXT]
        rows = [row for row, text in zip(rows, TEXT, strict=True) if kind in (None, text.kind)]
        total = sum(model(input_ids=row, labels=row).loss * (row.shape[1] - 1) for row in rows)
        return total / sum(row.shape[1] - 1 for row in rows)

    kinds = (None, "one", "other")
    before, damage = [loss(kind) for kind in kinds], meter_of(studied, top=1).damage(edit)
    with edit.applied(studied.layout):
        rises = [(loss(kind) - old).expm1().item() for kind, old in zip(kinds, before, strict=True)]
    found = [each.perplexity.value for each in (damage, *damage.kinds)]
    assert found == pytest.approx(rises, abs=1e-4)
    assert damage.worst.cost == max(kind.cost for kind in damage.kinds) > 0
    assert damage.rounding_floor is None
    assert damage.lost[0].nats >= damage.lost[-1].nats > 0


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_another_models_kl_and_agreement_are_exact_once_the_first_is_freed(architecture):
    studied = studied_model(architecture, ())
    other = studied_model(architecture, (), deepcopy(studied.loaded.model))
    torch.manual_seed(0)
    for weight in other.loaded.model.parameters():
        weight += 0.02 * torch.randn_like(weight)
    before, after = log_probabilities(studied), log_probabilities(other)
    meter = meter_of(studied)
    meter.head.drop_layers()
    assert not any(weight.numel() for weight in studied.layout.blocks.parameters())
    damage = meter.damage(Edit(), other)
    kl, same = (before.exp() * (before - after)).sum(-1), before.argmax(-1) == after.argmax(-1)
    assert damage.kl.value == pytest.approx(kl.mean().item(), rel=1e-3)
    assert damage.agreement.value == pytest.approx(same.float().mean().item(), abs=0.01)


def test_a_model_with_more_tokens_is_charged_for_the_probability_that_they_take():
    studied = studied_model(markers=())
    other = studied_model(markers=(), model=deepcopy(studied.loaded.model))

    def with_a_token_as_likely_as_all_others(_, __, logits):
        return torch.cat([logits, logits.logsumexp(-1, keepdim=True)], -1)

    other.loaded.model.lm_head.register_forward_hook(with_a_token_as_likely_as_all_others)
    # Half of the probability goes to a token that the unedited model lacks.
    assert meter_of(studied).damage(Edit(), other).kl.value == pytest.approx(math.log(2), rel=1e-3)


def test_one_passage_of_a_kind_has_no_interval():
    studied = studied_model()
    meter = meter_of(studied, list({text.kind: text for text in TEXT}.values()))
    damage = meter.damage(Edit(scales={busiest_neurons(studied.layout)[-1]: 9}))
    assert damage.worst.perplexity.high == math.inf


def test_losing_the_mark_is_no_kl_unless_the_text_needs_it():
    studied = studied_model()
    other = with_lower_logits(studied, studied.all_mark_tokens)
    damage = meter_of(studied).damage(Edit(), other)
    assert damage.kl.value == pytest.approx(0, abs=1e-6)
    assert damage.agreement.value == 1
    assert damage.perplexity.value < -0.001
    dashed = [replace(each, text=each.text.replace(" ", "—")) for each in TEXT]
    assert meter_of(studied, dashed).damage(Edit(), other).kl.value > 0.001


def test_its_own_answers_are_compared_away_from_the_marks():
    studied = studied_model(markers=[custom_marker("offer", pattern="Qz let me know")])
    tokenizer = studied.loaded.tokenizer
    before, mark, after = (
        tokenizer.encode(text) for text in ("The rain.\n", "Qz let me know", "!")
    )
    tokens, start = [9, 9, *before, *mark, *after], len(before) + 1
    marks = {"offer": Marks({}, [start], 1)}
    positions = list(range(1, len(tokens) - 1))
    answer = Transcript(Request(()), "", tokens, marks, positions, prompt_tokens=2)
    assert inside_marks(studied, answer) == set(range(start, start + len(mark)))
    meter = meter_of(studied)
    meter.add_answers([answer])
    removed, other = (with_lower_logits(studied, [token]) for token in (mark[0], before[0]))
    assert meter.damage(Edit(), removed).own_answers.kl.value == pytest.approx(0, abs=1e-6)
    assert meter.damage(Edit(), other).own_answers.kl.value > 1e-4


@pytest.mark.parametrize("bits", ROUNDINGS)
def test_rounding_gives_each_block_its_own_levels(bits):
    weights = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))
    weights = weights * torch.tensor([0, 1e-3, 1, 1, 10, 1e3])[:, None]
    rounded, step = round_to(weights, bits), weights.abs().amax(1, keepdim=True) / 2 ** (bits - 1)
    assert ((rounded - weights).abs() <= step * 1.001).all()
    assert max(len(row.unique()) for row in rounded) <= 2**bits
    assert (rounded - weights)[2:].abs().div(step[2:]).mean().item() == pytest.approx(
        0.25, abs=0.04
    )
    assert round_to(weights[:, :5].bfloat16(), bits).shape == (6, 5)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_oss"])
def test_a_rounded_model_is_one_whose_layers_were_rounded_for_good(architecture):
    studied = studied_model(architecture, ())
    other = studied_model(architecture, (), deepcopy(studied.loaded.model))
    for name, weight in other.layout.blocks.named_parameters():
        if weight.ndim > 1 and "router" not in name and "bias" not in name:
            weight.data = round_to(weight.data, 6)
    untouched, meter = log_probabilities(studied), meter_of(studied, bits=ROUNDINGS)
    eight, six, four = (each.damage.kl.value for each in meter.rounded())
    assert six == pytest.approx(meter.damage(Edit(), other).kl.value, rel=1e-3)
    assert 0 < eight < six < four
    with pytest.raises(IndexError), rounded_weights(studied.loaded.model, 4):
        studied.loaded.model(torch.tensor([[10**6]]))
    assert torch.equal(log_probabilities(studied), untouched)


def test_the_default_budget_is_that_of_six_bits_and_a_given_one_limits_perplexity_too():
    studied = studied_model(markers=())
    meter = meter_of(studied, TEXT * 3, bits=ROUNDINGS)
    rounded, neuron = meter.rounded(), busiest_neurons(studied.layout)[-1]
    budget = Budget.of(None, rounded)
    assert budget.limit == max(kind.kl.value for kind in rounded[1].damage.kinds)
    edits = (meter.damage(Edit(scales={neuron: scale})) for scale in (1, 300))
    verdicts = [budget.judge(damage, rounded) for damage in (*edits, rounded[0].damage)]
    assert [(each.status, each.less_than_bits) for each in verdicts] == [
        ("pass", 8),
        ("fail", None),
        ("pass", 6),
    ]
    damage = rounded[2].damage
    statuses = [Budget(damage.worst.cost * x).judge(damage, rounded).status for x in (0.99, 1.01)]
    assert statuses == ["fail", "pass"]
    assert budget.judge(meter_of(studied, TEXT[:2]).damage(Edit()), rounded).status == "not shown"
    with pytest.raises(InputError, match="give --budget"):
        Budget.of(None, [])


def test_rounding_in_bfloat16_is_measured_and_not_charged():
    text = [TextSample("text", f"In {n}, the harbour was dredged, and trade grew.") for n in (8, 9)]
    edit, found = Edit({Neuron(1, 700): 0}), {}
    for dtype in ("float32", "bfloat16"):
        loaded = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", dtype=dtype)
        found[dtype] = meter_of(StudiedModel(loaded), text).damage(edit)
    floor = found["bfloat16"].rounding_floor
    assert floor > 5 * found["float32"].kl.value
    assert abs(found["bfloat16"].kl.value - found["float32"].kl.value) < floor / 2
    # Rounded weights are run in bfloat16 too, so the figure set beside them keeps the floor.
    assert found["bfloat16"].whole_kl >= floor
