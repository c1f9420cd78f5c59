"""Tencent's Hy3: norms on q and k, and sigmoid routing with a selection bias."""

from refold.spellings import ConfigKey, Family, Spelling, gguf, hf, parts, written

_SHARED_KEY = ConfigKey(
    "n_shared_experts",
    int,
    0,
    encode=lambda f: f["n_shared_experts"] * f["moe_intermediate_size"],
    decode=lambda size, f: {"n_shared_experts": size // f["moe_intermediate_size"] or 1},
)

HY_V3 = Family(
    name="hy_v3",
    architecture="HYV3ForCausalLM",
    releases=("Hy3",),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.attention(qk_norm="shared"), parts.MLP_NORM),
        parts.dense_where_listed(parts.SIGMOID_MIXTURE),
        mtp=(
            "num_nextn_predict_layers",
            (
                (parts.ATTN_NORM, parts.attention(qk_norm="shared"), parts.MLP_NORM),
                parts.SIGMOID_MIXTURE,
            ),
        ),
    ),
    defaults={
        "vocab_size": 120832,
        "hidden_size": 4096,
        "intermediate_size": 13312,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 11158840.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "moe_intermediate_size": 1536,
        "num_local_experts": 192,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.826,
        "mlp_layer_types": None,
        "num_nextn_predict_layers": 0,
    },
    biases={
        "q k v o": "attention_bias",
        "gate up down": "mlp_bias",
        "shared_gate shared_up shared_down": "mlp_bias",
    },
    renamed={
        "num_experts": "num_local_experts",
        "num_shared_experts": "n_shared_experts",
        "router_scaling_factor": "routed_scaling_factor",
    },
    derive=lambda facts: parts.mlp_kinds(facts, 1),
    hf=Spelling(
        engine="models/hy_v3",
        rows=hf.DECODER
        | hf.MTP
        | {
            "model.layers.{layer}.mlp.router.gate": "router",
            "model.layers.{layer}.mlp.expert_bias{|}": "selection_bias",
            "model.layers.{layer}.mlp.shared_mlp.gate_proj": "shared_gate",
            "model.layers.{layer}.mlp.shared_mlp.up_proj": "shared_up",
            "model.layers.{layer}.mlp.shared_mlp.down_proj": "shared_down",
            "model.layers.{layer}.final_layernorm": "next_final_norm",
        },
        forms=hf.EXPERT_FORMS,
        older=(
            hf.SHARED_EXPERTS
            | hf.ROUTER
            | {"model.layers.{layer}.mlp.e_score_correction_bias{|}": "selection_bias"},
        ),
        state_dict="older",
        # vLLM, models/hy_v3.py, reads these.
        keys={
            "first_k_dense_replace": written(parts.count_leading_dense),
            "expert_hidden_dim": written(lambda facts: facts["moe_intermediate_size"]),
            "route_norm": written(True),
            "qk_norm": written(True),
        },
    ),
    gguf=Spelling(
        engine="src/models/hy-v3.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        | gguf.MTP
        | {"blk.{layer}.exp_probs_b{|}": "selection_bias"},
        keys={
            **gguf.PLAIN_SIGMOID_ROUTING,
            "expert_shared_feed_forward_length": _SHARED_KEY,
            "tensors": gguf.shown_by_tensors(gguf.list_dense_layers),
        },
    ),
)

FAMILIES = [HY_V3]
