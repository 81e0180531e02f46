"""The served model's tokenizer and vocabulary, read once in each of an engine's processes."""

from functools import lru_cache
from typing import Any

from transformers import AutoTokenizer

from emdash_guard.steering.vocabulary import Vocabulary, read_vocabulary


def tokens_of(vllm_config: Any) -> tuple[Any, Vocabulary]:
    model = vllm_config.model_config
    return _read(model.tokenizer, model.tokenizer_revision, model.trust_remote_code)


@lru_cache(maxsize=1)
def _read(name: str, revision: str | None, trusted: bool) -> tuple[Any, Vocabulary]:
    tokenizer = AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=trusted, mistral_format=False
    )
    return tokenizer, read_vocabulary(tokenizer)
