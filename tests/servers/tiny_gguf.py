"""Tiny models as GGUF files, since llama.cpp's converter does not come with its programs.

Nothing here needs to be trusted: the tests first check that llama.cpp gives transformers' logprobs
on the file, which it does only if every tensor is named and ordered as llama.cpp expects.
"""

import json

import gguf
import torch

from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Experts, by_output
from emdash_guard.steering.lora_export import GGUF_ARCHITECTURES
from tests.support.tiny_models import tiny_tokenizer

# For each GGUF setting, the names that it has in transformers' configurations.
_COUNTS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size n_inner",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_NUMBERS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def write_gguf(model, path):
    layout, architecture = Layout(model, prove=False), GGUF_ARCHITECTURES[model.config.model_type]
    writer, config = gguf.GGUFWriter(path, architecture), layout.config
    # Every layer of a tiny Gemma 3 has a window, which llama.cpp cannot run. No prompt fills it.
    counts = _COUNTS | ({"attention.sliding_window": ""} if architecture == "gemma3" else {})
    for table, add in ((counts, writer.add_uint32), (_NUMBERS, writer.add_float32)):
        for key, names in table.items():
            if value := next(filter(None, (getattr(config, n, 0) for n in names.split())), 0):
                add(f"{architecture}.{key}", value)
    rope = getattr(config, "rope_parameters", {})
    writer.add_rope_freq_base(rope.get("sliding_attention", rope).get("rope_theta", 1e4))
    if rope.get("rope_type") == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    _add_tokenizer(writer, config.vocab_size)
    for name, tensor in _tensors(layout, architecture):
        writer.add_tensor(name, tensor.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, size):
    tokenizer = tiny_tokenizer()
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens + [f"[{token}]" for token in range(len(tokens), size)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def _tensors(layout, architecture):
    [kind] = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, config = gguf.get_tensor_name_map(kind, len(layout.blocks)), layout.config
    for full, tensor in layout.model.named_parameters():
        if ".experts." in full or "vision" in full or "multi_modal" in full:
            continue
        module = layout.model.get_submodule(full.rpartition(".")[0])
        stored = full.replace("model.language_model.", "model.").replace(".sinks", ".sinks.weight")
        stored = stored.replace("moe.router.", "moe.router.layer.")
        name = names.get_name(stored, try_suffixes=(".weight", ".bias"))
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        if architecture == "gpt-oss":
            name = name.replace("ffn_norm", "post_attention_norm")
        is_llama = architecture in ("llama", "granite", "granitemoe", "smollm3")
        if is_llama and name.split(".")[-2] in ("attn_q", "attn_k"):
            size = config.hidden_size // config.num_attention_heads
            rows = torch.arange(len(tensor)).view(-1, getattr(config, "head_dim", size))
            tensor = tensor[torch.stack(rows.chunk(2, 1), -1).flatten()]
        yield name, by_output(module, tensor) if tensor.ndim == 2 else tensor
    for mlp in layout.mlps:
        if isinstance(mlp, Experts):
            yield from _expert_tensors(mlp)


def _expert_tensors(mlp):
    def joined(parameter):
        return torch.stack([mlp.up_rows(parameter, t) for t in getattr(mlp.module, parameter)])

    parts = {"weight": (*joined("gate_up_proj").unbind(2), mlp.directions().mT)}
    if mlp.has_bias:
        parts["bias"] = (*joined("gate_up_proj_bias").unbind(2), mlp.module.down_proj_bias)
    for suffix, tensors in parts.items():
        for name, tensor in zip(("gate", "up", "down"), tensors, strict=True):
            yield f"blk.{mlp.layer}.ffn_{name}_exps.{suffix}", tensor
