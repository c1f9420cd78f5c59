"""Kimi Linear: delta attention in most layers, and latent attention with no positions."""

from refold.spellings import (
    NEGATIVE_EXP,
    Config,
    Family,
    Spelling,
    gguf,
    hf,
    join,
    kda,
    latent,
    layer_keys,
    lookup,
    mapped,
    mlx,
    parts,
    shaped,
    stack,
    stored,
    written,
    wrong_if,
)


def _derive_facts(facts: Config) -> Config:
    layers = range(facts["num_hidden_layers"])
    listed = lookup(facts, "linear_attn_config.full_attn_layers")
    attending = [layer + 1 for layer in layers[4::4]] if listed is None else listed
    kinds = facts["layer_types"] or [
        parts.FULL if i + 1 in attending else parts.LINEAR for i in layers
    ]
    return {"layer_types": kinds, **parts.mlp_kinds(facts, facts["first_k_dense_replace"])}


def _number_layers(facts: Config, kind: str) -> list[int]:
    """Return the numbers of these layers, counting from one."""
    return [number for number, own in enumerate(facts["layer_types"], 1) if own == kind]


def linear_attn_config(facts: Config) -> Config:
    return {
        "kda_layers": _number_layers(facts, parts.LINEAR),
        "full_attn_layers": _number_layers(facts, parts.FULL),
        "num_heads": facts["linear_num_heads"],
        "head_dim": facts["linear_head_dim"],
        "short_conv_kernel_size": facts["linear_conv_kernel_dim"],
    }


KIMI_LINEAR = Family(
    name="kimi_linear",
    architecture="KimiLinearForCausalLM",
    releases=("Kimi Linear",),
    tower=parts.decoder(
        (
            parts.ATTN_NORM,
            parts.When(parts.recurs, parts.KIMI_DELTA, parts.latent_attention(positions=())),
        ),
        (parts.MLP_NORM, parts.dense_where_listed(parts.SIGMOID_MIXTURE)),
    ),
    defaults={
        "vocab_size": 163840,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 27,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-05,
        "tie_word_embeddings": False,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "num_key_value_heads": 32,
        "moe_intermediate_size": 1024,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.446,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "linear_num_heads": 32,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "layer_types": None,
        "mlp_layer_types": None,
    },
    biases={"q_down kv_down k_rope o": "attention_bias"},
    renamed={
        "linear_attn_config.num_heads": "linear_num_heads",
        "linear_attn_config.head_dim": "linear_head_dim",
        "linear_attn_config.short_conv_kernel_size": "linear_conv_kernel_dim",
        "model_max_length": "max_position_embeddings",
        "moe_renormalize": "norm_topk_prob",
        "num_expert_group": "n_group",
        "num_experts": "num_local_experts",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
    },
    derive=_derive_facts,
    layer_keys={
        "first_k_dense_replace": layer_keys.leading,
        "linear_attn_config.full_attn_layers": layer_keys.numbers_from_1,
        "linear_attn_config.kda_layers": layer_keys.numbers_from_1,
    },
    # Kimi K3 has this `model_type` too.
    foreign=("attn_res_block_size", "routed_expert_hidden_size"),
    hf=Spelling(
        engine="models/kimi_linear",
        stops_at={"transformers": hf.PACKED},
        rows=hf.DECODER
        | kda.HF_ROWS
        | latent.HF_ROWS
        | {
            "model.layers.{layer}.self_attn.A_log{|}": stored("a_log", "1 | 1 | ... | 1"),
            "model.layers.{layer}.block_sparse_moe.gate": "router",
            "model.layers.{layer}.block_sparse_moe.gate.e_score_correction_bias{|}": "selection_bias",
            "model.layers.{layer}.block_sparse_moe.shared_experts.gate_proj": "shared_gate",
            "model.layers.{layer}.block_sparse_moe.shared_experts.up_proj": "shared_up",
            "model.layers.{layer}.block_sparse_moe.shared_experts.down_proj": "shared_down",
        },
        forms={
            "split": {
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1": "expert_gate",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3": "expert_up",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2": "expert_down",
            },
            "fused": {
                "model.layers.{layer}.block_sparse_moe.experts.gate_up_proj{|}": stack(
                    join("expert_gate expert_up")
                ),
                "model.layers.{layer}.block_sparse_moe.experts.down_proj{|}": stack("expert_down"),
            },
        },
        # transformers saves the dense MLP under block_sparse_moe too.
        older=(
            {
                "model.layers.{layer}.block_sparse_moe.gate_proj": "gate",
                "model.layers.{layer}.block_sparse_moe.up_proj": "up",
                "model.layers.{layer}.block_sparse_moe.down_proj": "down",
            },
            kda.HF_IN_MEMORY
            | hf.SHARED_EXPERTS
            | hf.ROUTER
            | hf.FUSED_EXPERTS
            | {
                "model.layers.{layer}.self_attn.forget_gate.A_log{|}": stored(
                    "a_log", "1 | 1 | ... | 1"
                )
            },
        ),
        state_dict="older",
        keys={**kda.HF_KEYS, "moe_router_activation_func": written("sigmoid")},
    ),
    gguf=Spelling(
        name="kimi-linear",
        engine="src/models/kimi-linear.cpp",
        rows=gguf.DECODER
        | kda.GGUF_ROWS
        | gguf.EXPERTS
        | latent.GGUF_ROWS
        | {"blk.{layer}.ssm_a{|}": mapped(stored("a_log", "... | 1"), NEGATIVE_EXP)},
        older=(
            kda.GGUF_ROWS
            | kda.GGUF_LEADING_AXIS
            | {"blk.{layer}.ssm_a{|}": mapped(stored("a_log", "1 | 1 | ... | 1"), NEGATIVE_EXP)},
            latent.GGUF_JOINED_KV,
        ),
        keys={
            **kda.GGUF_KEYS,
            **gguf.SIGMOID_ROUTING,
            **gguf.LISTED_DENSE,
            "expert_weights_norm": None,
        },
        assumes={
            "norm_topk_prob": True,
            **kda.GGUF_ASSUMES,
            "q_lora_rank": wrong_if(
                lambda f: f["q_lora_rank"], "has no low-rank query, and this model has one"
            ),
            **gguf.SOME_GROUPS,
            **gguf.A_SHARED_EXPERT,
            **gguf.SMALL_EPS,
        },
        head="stored",
    ),
    mlx=Spelling(
        engine="models/kimi_linear.py",
        rows=hf.DECODER
        | kda.HF_ROWS
        | latent.HF_ROWS
        | hf.SHARED_EXPERTS
        | mlx.EXPERTS
        | latent.MLX_SPLIT_KV
        | hf.ROUTER
        | {
            "model.layers.{layer}.self_attn.A_log{|}": stored("a_log", "1 | 1 | ... | 1"),
            "model.layers.{layer}.self_attn.q_conv.conv": shaped("conv_q", "... | kernel | 1"),
            "model.layers.{layer}.self_attn.k_conv.conv": shaped("conv_k", "... | kernel | 1"),
            "model.layers.{layer}.self_attn.v_conv.conv": shaped("conv_v", "... | kernel | 1"),
            "model.layers.{layer}.mlp.e_score_correction_bias{|}": "selection_bias",
        },
        types={"router": mlx.EIGHT_BITS},
        keys={
            "first_k_dense_replace": written(parts.count_leading_dense),
            "linear_attn_config": written(linear_attn_config),
            "rope_theta": written(10000.0),
            "mla_use_nope": written(True),
        },
        engine_keys={"moe_router_activation_func": "sigmoid", "moe_layer_freq": 1},
        assumes={**mlx.DENSE_LAYERS_FIRST, **mlx.SMALL_EPS, "q_lora_rank": None},
    ),
)

FAMILIES = [KIMI_LINEAR]
