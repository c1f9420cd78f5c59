"""The tiny models of the families with recurrent layers."""

from tests.families import mtp

_DELTA_NET = {"num_hidden_layers": 3, "head_dim": 64, "full_attention_interval": 3}
_DELTA_NET |= {"shared_expert_intermediate_size": 160, "linear_conv_kernel_dim": 3}
_MAMBA = {"state_size": 24, "conv_kernel": 3, "time_step_rank": 32, "layer_norm_epsilon": 1e-3}
_MAMBA2 = {"mamba_n_heads": 32, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_d_conv": 3}
_MAMBA2 |= {"mamba_chunk_size": 16}
_LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
_LFM2 |= {"conv_L_cache": 4, "norm_eps": 1e-3}
_KDA = {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 8}
_KDA |= {"linear_num_heads": 8, "linear_head_dim": 64, "linear_conv_kernel_dim": 3}
CONFIGS = {
    "mamba": _MAMBA,
    "falcon_mamba": _MAMBA | {"mixer_rms_eps": 1e-3},
    "mamba2": _MAMBA
    | {"state_size": 8, "num_heads": 32, "head_dim": 16, "n_groups": 2, "chunk_size": 16},
    "nemotron_h": {
        "hybrid_override_pattern": "ME*E",
        "layer_norm_epsilon": 1e-3,
        "mamba_num_heads": 12,
        "mamba_head_dim": 32,
        "n_groups": 3,
        "ssm_state_size": 8,
        "conv_kernel": 3,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 160,
        "moe_latent_size": 64,
        "routed_scaling_factor": 2.5,
    },
    "jamba": {"num_hidden_layers": 3, "intermediate_size": 96, "mamba_d_state": 24}
    | {"attn_layer_period": 3, "attn_layer_offset": 1, "expert_layer_offset": 0}
    | {"mamba_dt_rank": 32, "mamba_d_conv": 3},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA2
    | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
    | {"intermediate_size": 96, "shared_intermediate_size": 160}
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
    | {"attention_multiplier": 0.1, "logits_scaling": 6.0},
    # Powers of two, which lose nothing in BF16. test_hybrids.py has a release's multipliers.
    "falcon_h1": _MAMBA2
    | {"mamba_d_ssm": 384, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
    | {"embedding_multiplier": 4.0, "lm_head_multiplier": 0.25, "key_multiplier": 0.5}
    | {"attention_in_multiplier": 2.0, "attention_out_multiplier": 0.25, "head_dim": 48}
    | {"ssm_in_multiplier": 0.5, "ssm_out_multiplier": 2.0, "mlp_multipliers": [2.0, 0.5]}
    | {"ssm_multipliers": [0.5, 2.0, 8.0, 4.0, 0.25]},
    "kimi_linear": _KDA
    | {"routed_scaling_factor": 1.5, "n_shared_experts": 2, "q_lora_rank": None},
    "lfm2": _LFM2 | {"intermediate_size": 700},
    "lfm2_moe": _LFM2 | {"num_dense_layers": 1},
    "qwen3_5_moe_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET,
    # Its end token is not the tokenizer's, as in the release, and its table's chunks are uneven.
    "qwen4_exp_text": _DELTA_NET
    | {"hc_count": 3, "hc_lowrank": 32, "output_gate_type": "sigmoid", "eos_token_id": 53}
    | {"partial_rotary_factor": 0.25, "indexer_n_heads": 5, "indexer_kv_heads": 1}
    | {"indexer_head_dim": 40, "indexer_budget": 12, "indexer_compress_ratio": 4}
    | {"ple_layer_ids": [2], "ngram_size": 3, "heads_per_ngram": 2, "ple_conv_kernel_size": 5}
    | {"ngram_vocab_size_base": 90, "split_ngram_parts": 11},
}
NEWER = {"qwen4_exp_text": {}}
AS_RELEASED = {"qwen4_exp_text": mtp.as_released_qwen4}
# PEFT refuses `all-linear` for these, since it reaches `out_proj`.
LORA_TARGETS = dict.fromkeys(
    ("mamba", "falcon_mamba", "mamba2", "nemotron_h", "falcon_h1"), r".*(?<!out)_proj"
)

_STEPS = ("time_step_min", "time_step_max", "time_step_floor", "time_step_scale")
_TRAINING = (*_STEPS, "time_step_init_scheme", "rescale_prenorm_residual", "z_loss_coefficient")
_KERNELS = ("use_mambapy", "use_associative_scan", "use_mamba_kernels", "residual_in_fp32")
_KERNELS += ("chunk_size", "mamba_chunk_size", "mamba_ssm_cache_dtype")
_RECURRENT = ("mamba", "falcon_mamba", "jamba", "bamba", "granitemoehybrid", "falcon_h1")
IGNORED = dict.fromkeys(_RECURRENT, (*_TRAINING, *_KERNELS)) | {
    "mamba2": (*_TRAINING, *_KERNELS, "time_step_rank"),
    "nemotron_h": (
        *(*_TRAINING, *_KERNELS, "moe_shared_expert_overlap", "mtp_layers_block_type"),
        *("attention_bias", "sliding_window", "mamba_proj_bias", "n_shared_experts"),
    ),
    "qwen4_exp_text": ("number_of_conv_states",),
    "kimi_linear": ("qk_head_dim",),
    "lfm2": ("full_attn_idxs",),
}
