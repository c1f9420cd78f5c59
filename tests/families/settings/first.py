"""What a family's tiny model needs beyond the usual sizes.

CONFIGS are given to its config class. AS_RUN is what llama.cpp runs in place of that config, where
refold warns of it. IGNORED are keys of the class that change nothing that the model computes.
"""

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 96}
CONFIGS = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "phi3": {"sliding_window": None},
    "gemma2": {"query_pre_attn_scalar": 48},
    "gemma3_text": {"query_pre_attn_scalar": 48, "num_hidden_layers": 7},
    "qwen3_moe": {"norm_topk_prob": True},
    "gpt_oss": {"max_position_embeddings": 131072, "intermediate_size": 96},
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 6.0,
    },
    "deepseek_v3": {
        "num_key_value_heads": 8,
        "n_shared_experts": 2,
        "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "qwen3_5_text": {"num_hidden_layers": 4, "head_dim": 64},
}
AS_RUN = {"gpt_oss": {"rope_parameters": {"truncate": True}}}
IGNORED = {
    "gemma": ("use_bidirectional_attention", "hidden_activation"),
    "gemma2": ("use_bidirectional_attention",),
    "gpt2": ("reorder_and_upcast_attn",),
    "deepseek_v3": ("qk_head_dim",),
}
