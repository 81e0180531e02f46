"""`steer` and `GuardLogitsProcessor`, in transformers' own `generate`."""

import copy
import gc
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import CompileConfig

from emdash_guard.api import EmdashError, GuardLogitsProcessor, steer
from emdash_guard.steering.circuit import Circuit, save_circuit
from tests.support.guard_gaps import escaped_dashes
from tests.support.tiny_models import VOCAB_SIZE, tiny_model, tiny_tokenizer

CLAMPS = {(0, 7): 0.0, (1, 12): 9.0}
TOKENS = torch.arange(40, 60)[None]
PROMPTS = ["The rain and the sun in the night", "A", "It is"]
TOKENIZER = tiny_tokenizer("qwen3")


@pytest.fixture
def circuit(tmp_path):
    neurons = [{"layer": layer, "index": at, "clamp": to} for (layer, at), to in CLAMPS.items()]
    shape = {"architecture": "qwen3", "layers": 2, "hidden": 64, "neurons": 96}
    mined = Circuit(model="tiny", shape=shape, fingerprint="0" * 64, neurons=neurons)
    save_circuit(mined, tmp_path / "c.yaml")
    return tmp_path / "c.yaml"


@pytest.fixture
def model():
    return tiny_model("qwen3")


def by_hand(model, strength=1.0):
    """A copy that blends each neuron towards its clamp, with none of the product's code."""
    model = copy.deepcopy(model)
    projections = [m for name, m in model.named_modules() if name.endswith("down_proj")]
    for (layer, index), clamp in CLAMPS.items():

        def blend(_, inputs, index=index, clamp=clamp):
            values = inputs[0].clone()
            values[..., index] = (1 - strength) * values[..., index] + strength * clamp
            return values

        projections[layer].register_forward_pre_hook(blend)
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def generate(model, prompts=PROMPTS, **options):
    inputs = TOKENIZER(prompts, padding=True, padding_side="left", return_tensors="pt")
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False} | options
    return model.generate(**inputs, **options)[:, inputs.input_ids.shape[1] :]


def state(model):
    return (
        [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        [sorted(vars(module)) for module in model.modules()],
        [(p.requires_grad, p.grad, p.tolist()) for p in model.parameters()],
        torch.random.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("strength", [0, 0.4, 1])
def test_a_left_padded_batch_is_steered_as_each_prompt_alone(model, circuit, strength):
    expected = by_hand(model, strength)
    with steer(model, str(circuit), strength=strength):
        torch.testing.assert_close(logits(model), logits(expected))
        batch = generate(model)
    assert batch.tolist() == [generate(expected, [prompt])[0].tolist() for prompt in PROMPTS]
    assert torch.equal(batch, generate(model)) == (strength == 0)


def test_an_unmerged_adapter_in_bfloat16(model, circuit):
    settings = LoraConfig(target_modules="all-linear", r=2, init_lora_weights=False)
    adapted = get_peft_model(model, settings).to(torch.bfloat16).eval()
    plain, expected = logits(adapted), logits(by_hand(adapted))
    with steer(adapted, circuit):
        assert torch.equal(logits(adapted), expected)
    assert not torch.equal(plain, expected)


def test_the_model_is_left_as_it_was_after_nesting_and_an_exception(circuit):
    model = tiny_model("qwen3", attention_dropout=0.5).train()
    model.lm_head.eval().requires_grad_(False)
    before = state(model)
    with pytest.raises(ZeroDivisionError), steer(model, circuit), steer(model, circuit, 0.5):
        raise ZeroDivisionError
    assert state(model) == before


def test_nested_blocks_compound_and_unwind(model, circuit):
    half, most = logits(by_hand(model, 0.5)), logits(by_hand(model, 0.75))
    with steer(model, circuit, 0.5):
        with steer(model, circuit, 0.5):
            torch.testing.assert_close(logits(model), most)
        torch.testing.assert_close(logits(model), half)


def test_code_compiled_earlier_is_steered_and_then_is_not(model, circuit):
    plain, expected = logits(model), logits(by_hand(model))
    compiled = torch.compile(model, backend="eager")
    logits(compiled)
    with steer(compiled, circuit):
        torch.testing.assert_close(logits(compiled), expected)
    torch.testing.assert_close(logits(compiled), plain)


def test_a_static_cache_which_generate_compiles_by_itself(model, circuit):
    compiling = CompileConfig(backend="eager", mode=None)
    compiling._compile_all_devices = True
    expected = generate(by_hand(model))
    with steer(model, circuit):
        got = generate(model, cache_implementation="static", compile_config=compiling)
    assert torch.equal(got, expected)


def test_steering_that_never_applied_is_said(model, circuit):
    with pytest.warns(UserWarning, match="did not run"), steer(model, circuit):
        logits(tiny_model("qwen3"))
    with pytest.warns(UserWarning, match="only as `with"):
        steer(model, circuit), gc.collect()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "a/name"}, "loaded transformers model"),
        ({"model": tiny_model("qwen3", intermediate_size=128)}, "another shape"),
        ({"circuit": "demo"}, "another shape"),
        ({"circuit": "absent.yaml"}, "no such file"),
        ({"strength": 1.5}, "from 0 to 1"),
        ({"strength": float("nan")}, "from 0 to 1"),
    ],
)
def test_what_cannot_be_steered_is_refused(model, circuit, change, message):
    with pytest.raises(EmdashError, match=message):
        steer(**{"model": model, "circuit": circuit} | change)


def ids(text):
    return TOKENIZER.encode(text)


@pytest.fixture(scope="module")
def guard():
    """Shared, as users share one between calls."""
    return GuardLogitsProcessor(TOKENIZER)


@pytest.fixture(scope="module")
def dashing():
    """It writes little but dashes, hyphens, the bytes of a dash, and a word."""
    model, lift = tiny_model("qwen3"), torch.zeros(VOCAB_SIZE)
    pieces = TOKENIZER.convert_tokens_to_ids(["â", "Ģ", "Ķ"])
    lift[[*ids("—"), *ids("-"), *ids(" "), *ids("the"), *pieces]] = 12.0
    lift[ids("—")] += 3
    model.lm_head.register_forward_hook(lambda _, __, scores: scores / 4 + lift)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 4, "top_p": 0.9},
        {"num_beams": 4, "num_return_sequences": 4},
        {"num_beams": 3, "do_sample": True},
        {"prompts": ["the- the--the"], "prompt_lookup_num_tokens": 3, "do_sample": True},
    ],
    ids=str,
)
def test_no_way_of_decoding_writes_a_dash(dashing, guard, options):
    def marks(**more):
        torch.manual_seed(0)
        written = generate(dashing, max_new_tokens=24, **options, **more)
        texts = TOKENIZER.batch_decode(written, skip_special_tokens=True)
        return sum(len(escaped_dashes(text)) + text.count("—") for text in texts)

    assert marks() > 0
    assert marks(logits_processor=[guard]) == 0


def allowed(guard, steps, token="—"):
    """Whether each row may write the token, after the processor has been shown each step."""
    for rows in steps:
        scores = guard(torch.tensor(rows), torch.zeros(len(rows), VOCAB_SIZE))
    return (scores[:, ids(token)[0]] == 0).tolist()


def test_a_beam_keeps_its_own_state_wherever_it_moves(guard):
    prompt, [tick], [word] = ids("Beams"), ids("`"), ids("the")
    code, prose = [*prompt, tick], [*prompt, word]
    steps = [[prompt, prompt], [code, prose], [[*prose, word], [*code, word]]]
    assert allowed(guard, steps) == [False, True]
    # Another call's rows come in between, and this one's go on.
    assert allowed(guard, [[ids("Other")], [[*code, word, word]]]) == [True]


def test_a_prompt_can_open_reasoning_but_not_code(guard):
    prompts = ["<|im_start|>assistant\n<think>\n", "<think></think>", "Go on:\n```\nx = "]
    rows = TOKENIZER(prompts, padding=True, padding_side="left").input_ids
    assert allowed(guard, [rows]) == [True, False, False]
    closed = [*rows[0], *ids("</think>")]
    assert allowed(guard, [[closed]]) == [False]


def test_a_prompt_given_as_embeddings(dashing, guard):
    embedded = dashing.get_input_embeddings()(TOKENS)
    for _ in range(2):
        written = dashing.generate(
            inputs_embeds=embedded, max_new_tokens=4, logits_processor=[guard]
        )
        assert "—" not in TOKENIZER.decode(written[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_redirect_spares_the_callers_scores_and_what_they_ruled_out(dtype):
    redirect, [dash], [comma] = GuardLogitsProcessor(TOKENIZER, "redirect"), ids("—"), ids(",")
    scores = torch.zeros(2, VOCAB_SIZE, dtype=dtype)
    scores[:, dash], scores[1, comma] = 9, -torch.inf
    given = scores.clone()
    redirect(torch.tensor([ids("A")] * 2), scores)
    guarded = redirect(torch.tensor([ids("A rain")] * 2), scores)
    assert (guarded.dtype, guarded[0].argmax(), guarded[1, comma]) == (dtype, comma, -torch.inf)
    assert torch.equal(scores, given)


@pytest.mark.parametrize(
    ("arguments", "message"), [(["a/name"], "needs a tokenizer"), ([TOKENIZER, "bam"], "redirect")]
)
def test_a_mistaken_guard_is_refused(arguments, message):
    with pytest.raises(EmdashError, match=message):
        GuardLogitsProcessor(*arguments)


def test_the_manuals_example_on_the_demo_model(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    blocks = re.findall(r"```python\n(.*?)```", Path("docs/python.md").read_text("utf-8"), re.S)
    exec(blocks[1], names := {})
    model, tokenizer, inputs = names["model"], names["tokenizer"], names["inputs"]
    with steer(model, "demo"):
        muted = model.generate(**inputs, max_new_tokens=16)
    after = model.generate(**inputs, max_new_tokens=16)
    assert ["—" in tokenizer.decode(output[0]) for output in (muted, after)] == [False, True]
