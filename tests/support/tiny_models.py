"""Seeded tiny random models of any family, with a tokenizer built in code."""

from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from tests.support.tiny_configs import VOCAB_SIZE, shrunk_config

DENSE = ("llama", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2")
EXPERTS = ("gpt_oss", "qwen3_moe")
ARCHITECTURES = DENSE + EXPERTS

_MERGED = [
    *("—", " —", "—and", "—the", "——", ".—", "”—", "–", " –", "―", "--", " --", "---", " -"),
    *("-known", "**", "``", "```", "\n\n", ",\n", ".\n", "  ", "“", "”", "…", "日", "本", "。"),
    *(" the", " and", " a", " of", " to", " is", " it", " in", " rain", " sun", " well", " night"),
    *("the", "and", "The", "user", "assistant", "system", "analysis", "final", "commentary"),
]
_PIECES = (
    r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # as Qwen
)
_CHATML_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)
_CHATML = _CHATML_TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_THINKING = _CHATML_TURNS + (
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and enable_thinking is false %}"
    "<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_HARMONY = (
    "<|start|>system<|message|>Current date: {{ strftime_now('%Y-%m-%d') }}\n"
    "Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% for m in messages %}<|start|>{{ 'developer' if m.role == 'system' else m.role }}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_HARMONY_TOKENS = [
    f"<|{name}|>" for name in ("start", "end", "message", "channel", "constrain", "return", "call")
]
_OWN_SETTINGS = {
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32},
    "phi3": {"original_max_position_embeddings": 2048},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 7.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def tiny_tokenizer(architecture="llama"):
    """A byte-level BPE with merged dash tokens, byte pieces and the family's control tokens."""
    tokenizer = _byte_level_bpe()
    if architecture == "gpt_oss":
        template, end, controls = _HARMONY, "<|return|>", _HARMONY_TOKENS
    else:
        template, end, controls = _CHATML, "<|im_end|>", ["<|im_start|>", "<|im_end|>"]
    tokenizer.add_special_tokens(["<|endoftext|>", *controls])
    if architecture.startswith("qwen3"):
        template = _THINKING
        # Qwen3 adds these without marking them special.
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=end, pad_token="<|endoftext|>", chat_template=template
    )


def tiny_model(architecture, seed=0, **settings):
    """A hidden size of 64. `settings` override the configuration.

    ARCHITECTURES and "gemma3" have two layers, and other families four. A multimodal family comes
    in the wrapper that its real checkpoints use.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = build(tiny_config(architecture, **settings))
        for name, parameter in model.named_parameters():
            _randomise(name, parameter.data)
    if architecture == "gpt_oss":
        stops = tiny_tokenizer(architecture).convert_tokens_to_ids(["<|return|>", "<|call|>"])
        model.generation_config.eos_token_id = stops
    return model.eval()


def build(config):
    wrapper = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.sub_configs
    return (AutoModelForImageTextToText if wrapper else AutoModelForCausalLM).from_config(config)


def save_tiny_model(architecture, folder, seed=0, **settings) -> Path:
    """Write the model and its tokenizer as an ordinary checkpoint."""
    tiny_model(architecture, seed, **settings).save_pretrained(folder)
    tiny_tokenizer(architecture).save_pretrained(folder)
    return Path(folder)


def _byte_level_bpe():
    to_symbols = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {symbol: i for i, symbol in enumerate(sorted(to_symbols.alphabet()))}
    merges = []
    for text in _MERGED:
        [(symbols, _)] = to_symbols.pre_tokenize_str(text)
        for end in range(2, len(symbols) + 1):
            if symbols[:end] not in vocabulary:
                vocabulary[symbols[:end]] = len(vocabulary)
                merges.append((symbols[: end - 1], symbols[end - 1]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex(_PIECES), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_symbols])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def tiny_config(architecture, **settings):
    tokenizer = tiny_tokenizer(architecture)
    common = {
        "vocab_size": VOCAB_SIZE,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    if architecture == "gpt2":
        sizes = {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 2, "n_positions": 2048}
        return AutoConfig.for_model("gpt2", **common | sizes | settings)
    if architecture == "gemma3":
        vision = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2}
        vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
        return AutoConfig.for_model(
            "gemma3",
            text_config=tiny_config("gemma3_text", **settings).to_dict(),
            vision_config=vision,
            mm_tokens_per_image=4,
        )
    if architecture not in ARCHITECTURES:
        return shrunk_config(architecture, **common | {"bos_token_id": 0} | settings)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048}
    own = _OWN_SETTINGS.get(architecture, {})
    return AutoConfig.for_model(architecture, **common | sizes | own | settings)


def _randomise(name, values):
    """Stock initialisation leaves norms at one and biases at zero, which would hide faults."""
    if name.endswith("bias") or name.endswith("sinks"):
        values.normal_(0, 0.1)
    elif values.ndim == 1:
        values.normal_(1 if values.any() else 0, 0.2)  # some norms add 1 to their weight
    else:
        values.normal_(0, 0.12)
