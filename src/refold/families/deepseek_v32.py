"""DeepSeek-V3.2: V3 with an indexer, which picks the tokens that attention sees."""

from refold.spellings import (
    Family,
    Spelling,
    gguf,
    hf,
    latent,
    layer_keys,
    megatron,
    mlx,
    parts,
    written,
)


def indexed_decoder(in_layers: parts.Parts, in_mtp: parts.Parts) -> parts.Tower:
    """Return the tower that has these indexers."""
    block, mixture = (
        (parts.ATTN_NORM, parts.latent_attention(), parts.MLP_NORM),
        parts.SIGMOID_MIXTURE,
    )
    return parts.decoder(
        (block, in_layers, parts.dense_where_listed(mixture)),
        mtp=("num_nextn_predict_layers", (block, in_mtp, mixture)),
    )


DEEPSEEK_V32 = Family(
    name="deepseek_v32",
    architecture="DeepseekV32ForCausalLM",
    releases=("DeepSeek-V3.2",),
    tower=indexed_decoder(parts.indexer(interleaved=False), parts.indexer(interleaved=False)),
    defaults={
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "hidden_act": "silu",
        "max_position_embeddings": 163840,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "moe_intermediate_size": 2048,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "first_k_dense_replace": 3,
        "num_nextn_predict_layers": 1,
        "mlp_layer_types": None,
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 64,
    },
    biases={
        "q_down kv_down k_rope o": "attention_bias",
        "index_k_norm": True,
        "gate up down shared_gate shared_up shared_down": "mlp_bias",
    },
    renamed={"n_routed_experts": "num_local_experts"},
    aliases={"num_experts": "num_local_experts"},
    derive=lambda facts: parts.mlp_kinds(facts, facts["first_k_dense_replace"]),
    layer_keys={"first_k_dense_replace": layer_keys.leading},
    hf=Spelling(
        engine="models/deepseek_v32",
        rows=hf.DECODER
        | hf.MTP
        | latent.HF_ROWS
        | latent.HF_INDEXER
        | hf.SHARED_EXPERTS
        | hf.ROUTER,
        forms=hf.EXPERT_FORMS,
        keys=latent.SIGMOID_ROUTER_KEYS,
    ),
    gguf=Spelling(
        name="deepseek32",
        engine="src/models/deepseek32.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | latent.GGUF_ROWS | gguf.MTP | latent.GGUF_INDEXER,
        older=(latent.GGUF_JOINED_KV, gguf.FUSED_EXPERTS),
        keys={
            **latent.GGUF_KEYS,
            **gguf.SIGMOID_ROUTING,
            **gguf.LISTED_DENSE,
            **latent.GGUF_INDEXER_KEYS,
        },
        assumes={
            **latent.ALL_HEADS,
            "rope_interleave": True,
            **latent.GGUF_ASSUMES,
            **gguf.SOME_GROUPS,
            **gguf.A_SHARED_EXPERT,
            **latent.GGUF_UNIT_MSCALE,
        },
    ),
    mlx=Spelling(
        engine="models/deepseek_v32.py",
        rows=hf.DECODER
        | latent.HF_ROWS
        | latent.HF_INDEXER
        | hf.SHARED_EXPERTS
        | mlx.EXPERTS
        | hf.ROUTER
        | latent.MLX_SPLIT_KV,
        types={"router": mlx.FLOAT},
        keys={
            **latent.SIGMOID_ROUTER_KEYS,
            "first_k_dense_replace": written(parts.count_leading_dense),
            "moe_layer_freq": written(1),
        },
        engine_keys={"indexer_rope_interleave": False},
        assumes={"rope_interleave": None, "mlp_bias": False, **mlx.DENSE_LAYERS_FIRST},
        head="stored",
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(
        engine="core/transformer/experimental_attention_variant/dsa.py",
        rows=megatron.DECODER
        | latent.MEGATRON_ROWS
        | megatron.INDEXER
        | megatron.EXPERTS
        | megatron.MTP,
        forms={"slime": megatron.SLIME_INDEXER},
    ),
)

FAMILIES = [DEEPSEEK_V32]
