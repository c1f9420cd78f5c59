"""The tiny models of mixtures of experts, with and without latent attention."""

_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1}
_GRANITE |= {"logits_scaling": 6.0, "intermediate_size": 96}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 96}
_YARN |= {"rope_theta": 300.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
_ALL_HEADS = {"num_key_value_heads": 8}
_ROUTING = {"routed_scaling_factor": 1.7, "n_shared_experts": 2, "norm_topk_prob": False}
_LATENT = _ALL_HEADS | _ROUTING
_INDEXER = {"index_n_heads": 5, "index_head_dim": 128, "index_topk": 400}
_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 300.0, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 96}
_LONG = {"rope_type": "longrope", "rope_theta": 300.0, "original_max_position_embeddings": 384}
_LONG |= {f"{key}_factor": [1.0 + i / 3 for i in range(8)] for key in ("short", "long")}


def _rope(theta, fraction=1.0):
    return {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": fraction}


CONFIGS = {
    "qwen2_moe": {"shared_expert_intermediate_size": 160},
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE | {"shared_intermediate_size": 160},
    "glm4_moe": _ROUTING | {"head_dim": 48, "use_qk_norm": True, "attention_bias": True},
    "solar_open": _ROUTING | _ROPE,
    "deepseek_v2": _ALL_HEADS
    | {"q_lora_rank": None, "routed_scaling_factor": 1.7, "n_shared_experts": 3}
    | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v32": _LATENT | _INDEXER | {"rope_parameters": _YARN},
    "glm4_moe_lite": _LATENT
    | {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "dense", "sparse"]},
    "glm_moe_dsa": _LATENT | _INDEXER | _ROPE,
    "mistral4": _LATENT
    | {
        "rope_parameters": _YARN
        | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.4}
    },
    "youtu": _ALL_HEADS | _ROPE,
    "minicpm3": _ALL_HEADS | {"rope_parameters": _LONG},
    "minimax_m2": {"intermediate_size": 96, "rotary_dim": 16},
    "olmoe": _ALL_HEADS | _ROPE | {"intermediate_size": 96, "head_dim": 32},
    "dots1": _LATENT | {"sliding_window": None},
    "ernie4_5_moe": {
        "moe_num_shared_experts": 3,
        "num_hidden_layers": 3,
        "moe_layer_start_index": 2,
    },
    "phimoe": {"intermediate_size": 96, "num_experts_per_tok": 2}
    | {"attention_bias": True, "lm_head_bias": True},
    "llama4_text": {"num_hidden_layers": 4, "interleave_moe_layer_step": 2, "intermediate_size": 96}
    | {"intermediate_size_mlp": 160, "rope_parameters": _LLAMA_3},
    "mimo_v2_flash": {"num_hidden_layers": 3, "attention_value_scale": 0.6}
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    | {"mlp_layer_types": ["sparse", "dense", "sparse"]}
    | {
        "rope_parameters": {
            "full_attention": _rope(300.0, 0.5),
            "sliding_attention": _rope(40.0, 0.5),
        }
    },
    "hunyuan_v1_moe": {"intermediate_size": 96, "moe_topk": [3, 3]}
    | {
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 30.0, "alpha": 9.0, "factor": 1.0}
    },
    "exaone_moe": {"num_hidden_layers": 3, "sliding_window_pattern": 3, "num_shared_experts": 2}
    | {"routed_scaling_factor": 1.7, "head_dim": 48},
    "afmoe": {
        "num_hidden_layers": 4,
        "num_dense_layers": 3,
        "route_scale": 1.7,
        "mup_enabled": True,
    },
}
IGNORED = {
    **dict.fromkeys(("deepseek_v2", "glm4_moe_lite", "youtu", "minicpm3"), ("qk_head_dim",)),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), ("qk_head_dim", "layer_types")),
    "ernie4_5_moe": ("moe_norm_min", "num_nextn_predict_layers"),
    "phimoe": ("input_jitter_noise",),
    "mistral4": ("qk_head_dim", "partial_rotary_factor"),  # both follow from the sizes of a head
}
NEWER = {"deepseek_v32": {"index_topk": 9}}
ALSO_NEWER = {"glm_moe_dsa": {"index_topk": 9, "indexer_types": ["full", "shared"]}}
UNJUDGED = {
    "phimoe": "llama.cpp runs it with RMS norms and a softmax router, and it has LayerNorms and "
    "SparseMixer",
}
