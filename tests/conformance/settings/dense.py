"""The dense families. See `first.py` for what each table means."""

SLIDING, FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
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
    "ministral3": {
        "sliding_window": None,
        "rope_parameters": _YARN
        | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
    },
}
