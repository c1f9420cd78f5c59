"""Mistral Small 4: latent attention with Ministral's growing queries, and a softmax router."""

from refold.spellings import (
    Config,
    Family,
    Spelling,
    computed,
    float_key,
    gguf,
    hf,
    int_key,
    latent,
    layer_keys,
    mlx,
    parts,
    rope_type,
    written,
)

_YARN = (
    {"rope_type": "yarn", "type": "yarn", "factor": 128.0, "beta_fast": 32.0, "beta_slow": 1.0}
    | {"original_max_position_embeddings": 8192, "max_position_embeddings": 1048576}
    | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
)


def _respell_config(config: Config, facts: Config) -> Config:
    """Spell rope as `rope_parameters`, without which the class finds no rotary part of a head."""
    scaling = {
        "original_max_position_embeddings": facts["max_position_embeddings"],
        **facts["rope_scaling"],
    }
    rope = scaling | {"rope_type": rope_type(scaling), "rope_theta": facts["rope_theta"]}
    flat = ("rope_scaling", "rope_theta", "partial_rotary_factor", "head_dim")
    return {k: v for k, v in config.items() if k not in flat} | {"rope_parameters": rope}


MISTRAL4 = Family(
    name="mistral4",
    architecture="Mistral4ForCausalLM",
    releases=("Mistral Small 4",),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.latent_attention(), parts.MLP_NORM),
        parts.QUERY_TEMPERATURE,
        parts.dense_first((parts.experts(), parts.shared_experts())),
    ),
    defaults={
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 32,
        "q_lora_rank": 1024,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "moe_intermediate_size": 2048,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "first_k_dense_replace": 0,
        "rope_interleave": True,
    },
    biases={"q_down kv_down k_rope o": "attention_bias"},
    renamed={"n_routed_experts": "num_local_experts"},
    derive=lambda facts: {"rope_scaling": facts["rope_scaling"] or _YARN},
    layer_keys={"first_k_dense_replace": layer_keys.leading},
    hf=Spelling(
        engine="models/mistral4",
        rows=hf.DECODER | latent.HF_ROWS | hf.SHARED_EXPERTS | hf.ROUTER,
        forms={"fused": hf.FUSED_EXPERTS, "split": hf.SPLIT_EXPERTS},
        respell=_respell_config,
        assumes=hf.NO_SPLIT_EXPERTS,
    ),
    gguf=Spelling(
        engine="src/models/mistral4.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | latent.GGUF_ROWS,
        older=(latent.GGUF_JOINED_KV, gguf.FUSED_EXPERTS),
        keys={
            **latent.GGUF_KEYS,
            **gguf.SIGMOID_ROUTING,
            "expert_gating_func": computed(1),
            "attention.temperature_scale": float_key("rope_scaling.llama_4_scaling_beta", 0.0),
            "attention.temperature_length": int_key(
                "rope_scaling.original_max_position_embeddings"
            ),
        },
        assumes={
            **latent.ALL_HEADS,
            "rope_interleave": True,
            **latent.GGUF_WHOLE_QUERY_BY_DEPTH,
            **latent.GGUF_ASSUMES,
            **gguf.SOME_GROUPS,
            **gguf.A_SHARED_EXPERT,
            **latent.GGUF_UNIT_MSCALE,
        },
    ),
    mlx=Spelling(
        engine="models/mistral4.py",
        rows=hf.DECODER
        | latent.HF_ROWS
        | hf.SHARED_EXPERTS
        | mlx.EXPERTS
        | latent.MLX_SPLIT_KV
        | hf.ROUTER,
        keys={"rope_parameters": written(mlx.rope_parameters)},
        head="stored",
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [MISTRAL4]
