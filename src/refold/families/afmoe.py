"""Arcee's Trinity: gated attention, four norms, and rotary positions only in the sliding layers."""

from refold.spellings import (
    Family,
    Spelling,
    computed,
    gguf,
    hf,
    layer_keys,
    mlx,
    parts,
    stack,
    written,
)

_ATTENTION = parts.attention(
    qk_norm="shared", gate=True, positions=parts.rotary_where(parts.of_kind(parts.SLIDING))
)

_HF_ROWS = (
    hf.DECODER
    | hf.SHARED_EXPERTS
    | hf.OUTPUT_NORMS
    | {
        "model.layers.{layer}.self_attn.gate_proj": "q_gate",
        "model.layers.{layer}.pre_mlp_layernorm": "mlp_norm",
        "model.layers.{layer}.post_mlp_layernorm": "mlp_out_norm",
        "model.layers.{layer}.mlp.router.gate": "router",
        "model.layers.{layer}.mlp.expert_bias{|}": "selection_bias",
    }
)

AFMOE = Family(
    name="afmoe",
    architecture="AfmoeForCausalLM",
    releases=("Trinity",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        _ATTENTION,
        parts.ATTN_OUT_NORM,
        parts.MLP_NORM,
        parts.dense_first(parts.SIGMOID_MIXTURE),
        parts.MLP_OUT_NORM,
    ),
    defaults={
        "vocab_size": 200192,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 16384,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "head_dim": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
        "num_local_experts": 64,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.0,
        "mup_enabled": False,
        "sliding_window": 1024,
        "layer_types": None,
        "global_attn_every_n_layers": 4,
    },
    biases={"q k v o": "attention_bias"},
    renamed={
        "num_experts": "num_local_experts",
        "num_shared_experts": "n_shared_experts",
        "num_dense_layers": "first_k_dense_replace",
        "route_scale": "routed_scaling_factor",
    },
    derive=lambda facts: {
        "layer_types": parts.full_every(facts["global_attn_every_n_layers"], facts)
    },
    layer_keys={
        "first_k_dense_replace": layer_keys.leading,
        "num_dense_layers": layer_keys.leading,
        "global_attn_every_n_layers": layer_keys.period_unless("layer_types"),
    },
    hf=Spelling(
        engine="models/afmoe",
        rows=_HF_ROWS,
        forms=hf.EXPERT_FORMS,
        # vLLM, models/afmoe.py, reads these.
        keys={
            "score_func": written("sigmoid"),
            "route_norm": written(True),
            "n_group": written(1),
            "topk_group": written(1),
        },
    ),
    gguf=Spelling(
        engine="src/models/afmoe.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | {"blk.{layer}.attn_gate": "q_gate"},
        keys={
            **gguf.SIGMOID_ROUTING,
            "expert_group_count": computed(1),
            "expert_group_used_count": computed(1),
            "expert_weights_norm": computed(True, bool),
            "attention.sliding_window": gguf.WINDOW,
            "attention.sliding_window_pattern": computed(4),
        },
        assumes={"mup_enabled": True, **gguf.A_SLIDING_LAYER},
    ),
    mlx=Spelling(
        engine="models/afmoe.py",
        rows=_HF_ROWS
        | {
            "model.layers.{layer}.mlp.experts.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.mlp.experts.up_proj": stack("expert_up"),
            "model.layers.{layer}.mlp.experts.down_proj": stack("expert_down"),
        },
        types={"router": mlx.EIGHT_BITS},
        engine_keys={"route_norm": True, "score_func": "sigmoid", "n_group": 1, "topk_group": 1},
        assumes={"attention_bias": False, **mlx.BOTH_KINDS_OF_LAYER},
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [AFMOE]
