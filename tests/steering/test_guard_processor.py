"""`GuardLogitsProcessor`, in transformers' own `generate`."""

import pytest
import torch

from emdash_guard.api import EmdashError, GuardLogitsProcessor
from tests.support.tiny_models import VOCAB_SIZE, tiny_model, tiny_tokenizer

TOKENS = torch.arange(40, 60)[None]
PROMPTS = ["The rain and the sun in the night", "A", "It is"]
TOKENIZER = tiny_tokenizer("qwen3")


def generate(model, prompts=PROMPTS, **options):
    inputs = TOKENIZER(prompts, padding=True, padding_side="left", return_tensors="pt")
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False} | options
    return model.generate(**inputs, **options)[:, inputs.input_ids.shape[1] :]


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
def test_no_way_of_decoding_writes_an_em_dash(dashing, guard, options):
    def marks(**more):
        torch.manual_seed(0)
        written = generate(dashing, max_new_tokens=24, **options, **more)
        texts = TOKENIZER.batch_decode(written, skip_special_tokens=True)
        # An indented line may turn out to be code, so there the processor bans nothing.
        return sum(text.count("—") for text in texts if not text.startswith("    "))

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
