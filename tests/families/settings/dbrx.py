"""DBRX keeps most sizes in two sections of its config."""

CONFIGS = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 300.0},
        "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 12, "moe_top_k": 3},
        "rope_theta": 300.0,
    }
}
IGNORED = {
    "dbrx": (
        "ffn_config.hidden_size",  # the class copies d_model there
        "ffn_config.moe_jitter_eps",
        "ffn_config.moe_loss_weight",
    )
}
ALSO_NEWER = {"dbrx": {}}
