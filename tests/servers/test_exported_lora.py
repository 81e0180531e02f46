"""An exported GGUF LoRA gives, in llama-server and in ollama, the logprobs of the hooked model."""

import httpx2
import pytest

from emdash_guard.steering.lora_export import GGUF_ARCHITECTURES
from tests.servers.tiny_gguf import write_gguf
from tests.support.loras import EVERY, TinyBase, random_lora
from tests.support.programs import free_port, running
from tests.support.tiny_configs import VOCAB_SIZE
from tests.support.tiny_models import tiny_tokenizer

TOKENS = tiny_tokenizer().encode("The rain in the night, and a sun of the well is to it")
# llama.cpp keeps keys and values in float16.
TOLERANCE = 0.01
SETTINGS = {
    # Two heads share each key, as in most real models.
    "llama": {"num_attention_heads": 4, "num_key_value_heads": 2},
    "granite": {"logits_scaling": 1.0},
    "qwen3_moe": {"norm_topk_prob": True},  # as in the real ones, and as llama.cpp assumes
}


def exported(family, folder):
    """An adapter on every projection, with a circuit on top of it."""
    base = TinyBase.save(family, folder, **SETTINGS.get(family, {}))
    write_gguf(base.model, folder / "base.gguf")
    lora = random_lora(base.model, EVERY, rank=16, size=0.05)
    return base, *base.export("edit.gguf", "gguf", lora, base.circuit())


def post(url, body):
    reply = httpx2.post(url, json=body, trust_env=False, timeout=120)
    assert reply.is_success, reply.text
    return reply.json()


def assert_equals_hooked(base, edit, tokens, edited, plain):
    """`edited` and `plain` are the logprobs of the top tokens, with and without the adapter."""

    def error(found, expected):
        return max(abs(logprob - expected[token].item()) for token, logprob in found)

    hooked = base.logprobs(tokens, edit)[-1]
    assert error(plain, base.logprobs(tokens)[-1]) < TOLERANCE
    assert error(edited, hooked) < TOLERANCE
    assert error(plain, hooked) > 10 * TOLERANCE


@pytest.mark.parametrize("family", GGUF_ARCHITECTURES)
def test_llama_server(family, tmp_path, monkeypatch):
    base, command, edit = exported(family, tmp_path)
    url = f"http://127.0.0.1:{(port := free_port())}"
    command += f"--offline --host 127.0.0.1 --port {port} --threads 1 --parallel 1".split()
    command += ["--ctx-size", "256", "--flash-attn", "off", "--no-warmup", "--fit", "off"]

    def top(**settings):
        request = {"prompt": TOKENS, "n_predict": 1, "n_probs": 200, "cache_prompt": False}
        # A lone byte of UTF-8 would be held back, with its logprobs.
        request |= {"temperature": 0, "logit_bias": [[TOKENS[0], 100]]}
        [step] = post(f"{url}/completion", request | settings)["completion_probabilities"]
        return [(token["id"], token["logprob"]) for token in step["top_logprobs"]]

    monkeypatch.chdir(tmp_path)
    with running(command, f"{url}/health", tmp_path / "log"):
        assert_equals_hooked(base, edit, TOKENS, top(), top(lora=[{"id": 0, "scale": 0}]))


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_ollama(family, ollama, tmp_path):
    base, _, edit = exported(family, tmp_path)
    tokenizer = tiny_tokenizer()
    # ollama gives a token's text, and no id.
    by_text = {tokenizer.decode([token]): token for token in range(len(tokenizer))}
    by_text |= {f"[{token}]": token for token in range(len(tokenizer), VOCAB_SIZE)}
    by_text = {text: token for text, token in by_text.items() if text and text.isascii()}
    # It gives no logprobs for a lone byte of UTF-8, so the prompt ends where none comes next.
    following = zip(
        *(base.logprobs(TOKENS, e).argmax(-1).tolist() for e in (edit, None)), strict=True
    )
    end = max(at for at, pair in enumerate(following, 1) if set(pair) <= set(by_text.values()))
    tokens = TOKENS[:end]
    assert end > 4

    def top(name, adapter=""):
        ollama.create(name, f"FROM {tmp_path / 'base.gguf'}\n{adapter}\n")
        request = {"model": name, "prompt": tokenizer.decode(tokens), "raw": True, "stream": False}
        request |= {"logprobs": True, "top_logprobs": 20}
        request["options"] = {"num_predict": 1, "num_thread": 1, "temperature": 0}
        [step] = post(ollama.url.replace("/v1", "/api/generate"), request)["logprobs"]
        readable = [t for t in step["top_logprobs"] if t["token"] in by_text]
        return [(by_text[token["token"]], token["logprob"]) for token in readable]

    edited = top(f"{family}-edited", f"ADAPTER {tmp_path / 'edit.gguf'}")
    assert_equals_hooked(base, edit, tokens, edited, top(family))
