"""The dense families. See `first.py` for what each table means."""

SLIDING, FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
_BASE = {"rope_type": "default", "rope_theta": 300.0}
LLAMA_3 = _BASE | {"rope_type": "llama3", "factor": 6.0, "original_max_position_embeddings": 32}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "intermediate_size": 160,
        "head_dim": 16,
        "global_head_dim": 32,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "moe_intermediate_size": 32,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": 600,
        "final_logit_softcapping": 7.0,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 300.0},
            FULL: {"rope_type": "proportional", "rope_theta": 40.0, "partial_rotary_factor": 0.375},
        },
    },
    "gemma3n_text": {  # llama.cpp's sparsity takes the deviation of a sample, so the MLP is wide
        "intermediate_size": 2048,
        "layer_types": [SLIDING, FULL],
        "activation_sparsity_pattern": [0.95] * 2,
        "num_kv_shared_layers": 0,
        "head_dim": 16,
        "vocab_size_per_layer_input": 600,
        "rope_parameters": {SLIDING: _BASE, FULL: _BASE | {"rope_theta": 40.0}},
    },
    "ministral3": {
        "sliding_window": None,
        "rope_parameters": _YARN
        | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
    },
    "olmo3": {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, FULL, SLIDING],
        "rope_parameters": {SLIDING: _BASE, FULL: _BASE | _YARN | {"attention_factor": 1.3}},
    },
    "smollm3": {"num_hidden_layers": 4, "rope_parameters": _BASE},
    "glm4": {"rope_parameters": _BASE | {"partial_rotary_factor": 0.75}},
    "glm": {"head_dim": 32, "rope_parameters": _BASE},
    "cohere2": {"layer_types": [SLIDING, FULL], "logit_scale": 0.3, "rope_parameters": _BASE},
    "hunyuan_v1_dense": {
        "rope_parameters": _BASE | {"rope_type": "dynamic", "factor": 1.0, "alpha": 50.0}
    },
    "ernie4_5": {"rope_parameters": _BASE},
    "exaone4": {"sliding_window": None, "layer_types": [FULL] * 2, "rope_parameters": LLAMA_3},
    "seed_oss": {"rope_parameters": _BASE},
    "apertus": {"rope_parameters": _BASE},
    "gpt_neox": {"rope_parameters": _BASE | {"partial_rotary_factor": 0.5}, "layer_norm_eps": 0.01},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2, "rope_parameters": _BASE},
    "starcoder2": {"sliding_window": None, "norm_epsilon": 0.01, "rope_parameters": _BASE},
    "arcee": {"rope_parameters": _BASE | _YARN},
    "bitnet": {"hidden_act": "silu", "tie_word_embeddings": True},
    "bloom": {"layer_norm_epsilon": 0.01},
    "jais2": {"num_key_value_heads": 8, "rope_parameters": _BASE},
    "mpt": {"attn_config": {"clip_qkv": 1.5}, "layer_norm_epsilon": 0.01},
    "nemotron": {"mlp_bias": True, "norm_eps": 0.01, "rope_parameters": _BASE},
    "olmo": {"clip_qkv": 1.5, "rope_parameters": _BASE},
    "stablelm": {"qk_layernorm": True, "use_parallel_residual": True, "use_qkv_bias": True},
}
IGNORED = {
    "gemma3n_text": ("altup_coef_clip",),
    "bloom": ("slow_but_exact",),
    "gpt_bigcode": ("attention_softmax_in_fp32", "scale_attention_softmax_in_fp32"),
    "gpt_neox": ("is_decoder",),
    "mpt": ("attn_config", "learned_pos_emb", "init_device", "no_bias", "embedding_fraction"),
}
UNJUDGED = {
    "bitnet": "llama.cpp runs it with SiLU, and the release has a squared ReLU, so only a model "
    "with SiLU goes to GGUF",
}
