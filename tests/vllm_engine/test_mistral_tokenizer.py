"""vLLM brings mistral_common, and transformers then prefers it wherever there is a tekken.json."""

import base64
import json

from transformers import AutoTokenizer

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.select import open_backend
from tests.support.asking import ask, responses
from tests.support.tiny_models import save_tiny_model


def answer(folder):
    backend = open_backend(BackendSettings(str(folder), device="cpu"))
    return responses(backend, [ask(max_tokens=8)])


def test_a_tekken_file_changes_nothing(tmp_path):
    before = answer(save_tiny_model("mistral", tmp_path))
    pieces = [
        {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None}
        for n in range(256)
    ]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 356, "default_num_special_tokens": 100}
    tekken = {"config": sizes | {"pattern": r"\S+|\s+", "version": "v3"}, "vocab": pieces}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    assert "MistralCommon" in type(AutoTokenizer.from_pretrained(tmp_path)).__name__
    assert answer(tmp_path) == before
