"""Poolside's Laguna: gated attention, with heads and rotary positions that differ by layer."""

from refold.spellings import (
    Config,
    ConfigKey,
    Facts,
    Family,
    Spelling,
    Tensors,
    float_key,
    gguf,
    hf,
    int_key,
    mlx,
    parts,
    with_rope_by_layer_type,
)

_GATE = parts.head_gate(
    "softplus", lambda f: 1 if f["gating"] in (True, "per-head") else f["head_dim"], "gating"
)
_ATTENTION = parts.Varying(
    (parts.attention(qk_norm="shared"), _GATE),
    {"num_attention_heads": lambda f: f["num_attention_heads_per_layer"][f[parts.LAYER]]},
)
_USUAL_ROPE = {
    "rope_theta": 5e5,
    "partial_rotary_factor": 0.5,
    "rope_local_base_freq": 1e4,
    "rope_local_rotary_factor": 1.0,
}


def _derive_facts(facts: Config) -> Config:
    """Fill in the lists by layer, and the usual rope if the config has no `rope_parameters`."""
    stated = {"partial_rotary_factor": facts["partial_rotary_factor"] or 1.0}
    layers = facts["num_hidden_layers"]
    return {
        **(stated | parts.local_rope(facts | stated) if facts["rope_theta"] else _USUAL_ROPE),
        **parts.mlp_kinds(facts, 1),
        "gating": True if facts["gating"] is None else facts["gating"],
        "layer_types": facts["layer_types"] or [parts.FULL] * layers,
        "num_attention_heads_per_layer": facts["num_attention_heads_per_layer"]
        or [facts["num_attention_heads"]] * layers,
    }


def _find_gating(tensors: Tensors) -> Facts:
    gate, queries = (tensors.get(f"blk.0.attn_{name}.weight") for name in ("gate", "q"))
    return {"gating": "per-element" if gate and queries and gate.rows == queries.rows else True}


_HF_ROWS = (
    hf.DECODER
    | hf.ROUTER
    | {
        "model.layers.{layer}.self_attn.g_proj": "head_gate",
        "model.layers.{layer}.mlp.experts.e_score_correction_bias{|}": "selection_bias",
        "model.layers.{layer}.mlp.shared_expert.gate_proj": "shared_gate",
        "model.layers.{layer}.mlp.shared_expert.up_proj": "shared_up",
        "model.layers.{layer}.mlp.shared_expert.down_proj": "shared_down",
    }
)

LAGUNA = Family(
    name="laguna",
    architecture="LagunaForCausalLM",
    releases=("Laguna",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        _ATTENTION,
        parts.LOCAL_ROTARY,
        parts.MLP_NORM,
        parts.dense_where_listed(
            (parts.SIGMOID_EXPERTS, parts.shared_expert("shared_expert_intermediate_size"))
        ),
    ),
    defaults={
        "vocab_size": 100352,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 40,
        "num_attention_heads": 48,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-06,
        "rope_theta": None,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "shared_expert_intermediate_size": 512,
        "moe_intermediate_size": 512,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "partial_rotary_factor": None,
        "rope_local_base_freq": None,
        "rope_local_scaling": None,
        "rope_local_rotary_factor": None,
        "layer_types": None,
        "mlp_layer_types": None,
        "num_attention_heads_per_layer": None,
        "sliding_window": 512,
        "routed_scaling_factor": 1.0,
        "moe_router_logit_softcapping": 0.0,
        "moe_apply_router_weight_on_input": False,
        "gating": None,
    },
    biases={"q k v o": "attention_bias"},
    renamed={
        "num_experts": "num_local_experts",
        "moe_routed_scaling_factor": "routed_scaling_factor",
    },
    derive=_derive_facts,
    hf=Spelling(
        engine="models/laguna",
        rows=_HF_ROWS,
        forms=hf.EXPERT_FORMS,
        older=(
            hf.SHARED_EXPERTS
            | {"model.layers.{layer}.mlp.gate.e_score_correction_bias{|}": "selection_bias"},
        ),
        state_dict="older",
        respell=with_rope_by_layer_type,
    ),
    gguf=Spelling(
        engine="src/models/laguna.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | {"blk.{layer}.attn_gate": "head_gate"},
        keys={
            **gguf.PLAIN_SIGMOID_ROUTING,
            **gguf.LISTED_DENSE,
            "expert_shared_feed_forward_length": int_key(
                "shared_expert_intermediate_size", required=True
            ),
            "attention.head_count": gguf.by_layer(
                lambda f: f["num_attention_heads_per_layer"][f[parts.LAYER]],
                lambda each, _: {
                    "num_attention_heads": each[0],
                    "num_attention_heads_per_layer": each,
                },
            ),
            "attention.sliding_window_pattern": gguf.SLIDING_AFTER_FULL,
            "attention.sliding_window": gguf.WINDOW_IF_USED,
            "rope.freq_base_swa": float_key("rope_local_base_freq"),
            "rope.dimension_count_swa": ConfigKey(
                "rope_local_rotary_factor",
                int,
                encode=lambda f: int(f["head_dim"] * f["rope_local_rotary_factor"]),
                decode=lambda size, f: {
                    "rope_local_rotary_factor": parts.rotary_fraction(size, f["head_dim"])
                },
            ),
            **gguf.YARN_BETAS,
            "tensors": gguf.shown_by_tensors(_find_gating),
        },
    ),
    mlx=Spelling(
        engine="models/laguna.py",
        rows=_HF_ROWS | mlx.EXPERTS | hf.ROUTER | {"model.layers.{layer}.mlp.gate.proj": "router"},
        types={"router": mlx.EIGHT_BITS},
        keys={"partial_rotary_factor": None},
        engine_keys={"qkv_bias": False, "moe_router_score_func": "sigmoid"},
        assumes={
            "attention_bias": False,
            "moe_apply_router_weight_on_input": False,
            "gating": True,
            **mlx.A_FULL_LAYER,
        },
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [LAGUNA]
