"""Any family's stock configuration, shrunk until its model builds in a moment."""

import inspect

from transformers import CONFIG_MAPPING

VOCAB_SIZE = 512
"""Larger than any tokenizer here, as real models pad theirs."""
LAYERS = 4
# Each size, under the names that families give it. Widths all differ, so that a mix-up shows.
_SIZES = {
    "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim": 64,
    "lru_width input_embedding_size output_embedding_size": 64,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth": LAYERS,
    "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff": 96,
    "d_inner dim_ff feed_forward_size dense_intermediate_size": 96,
    "intermediate_size_mlp": 112,
    "moe_intermediate_size expert_ffn_hidden_size expert_intermediate_size": 40,
    "shared_expert_intermediate_size shared_intermediate_size": 48,
    "moe_shared_expert_intermediate_size shared_experts_intermediate_size": 48,
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads": 2,
    "encoder_attention_heads num_key_value_heads num_kv_heads index_n_heads index_num_heads": 2,
    "head_dim d_head dim_head kv_channels global_head_dim v_head_dim index_head_dim": 32,
    "attention_head_size linear_key_head_dim linear_value_head_dim linear_head_dim": 32,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim kv_lora_rank q_lora_rank o_lora_rank": 16,
    "linear_num_key_heads linear_num_value_heads linear_num_heads": 2,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts": 2,
    "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers": 1,
    "mamba_n_heads mamba_num_heads": 4,
    "mamba_d_head mamba_head_dim": 32,
    "mamba_d_ssm": 128,
    "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size": 8,
    "hidden_size_per_layer_input laurel_rank": 8,
    "n_shared_experts": 1,
    "num_kv_shared_layers": 0,
    "max_position_embeddings n_positions": 2048,
    "vocab_size_per_layer_input unpadded_vocab_size": VOCAB_SIZE,
    "is_decoder": True,
}
_MIXED = ["conv", "full_attention"] * 2
_SHARED_BLOCK = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
_OWN_SETTINGS = {
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "emu3": {"vocabulary_map": {}},
    "dots3_note_text": {"per_layer_config": {}},
    "glm4_moe": {"head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"num_key_value_heads": 1},
    "lfm2": {"layer_types": _MIXED},
    "lfm2_moe": {"layer_types": _MIXED},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds_dim": (32, 32), "attn_layers": ["local"] * LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCK,
    "zamba2": _SHARED_BLOCK,
    "zaya": {"num_experts_per_tok": 1},
    # Stock settings that leave out what real checkpoints have.
    "granite": {"residual_multiplier": 0.22, "logits_scaling": 8.0, "embedding_multiplier": 12.0},
    "granitemoe": {"residual_multiplier": 0.22, "logits_scaling": 6.0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "llama4_text": {"interleave_moe_layer_step": 2},
}


def shrunk_config(family, **settings):
    """`settings` go to the text model, which may be inside a multimodal wrapper."""
    kind = CONFIG_MAPPING[family]
    return kind(**_arguments(kind(), settings))


def _arguments(stock, settings):
    taken = inspect.signature(type(stock)).parameters
    sizes = {name: size for names, size in _SIZES.items() for name in names.split()}
    arguments = {name: size for name, size in sizes.items() if name in taken}
    for name in stock.sub_configs:
        if (part := getattr(stock, name, None)) is not None:
            arguments[name] = _arguments(part, settings if name == "text_config" else {})
            arguments[name] |= {"model_type": part.model_type} if part.model_type else {}
    own = _OWN_SETTINGS.get(stock.model_type, {})
    return arguments | own | ({} if "text_config" in arguments else settings)
