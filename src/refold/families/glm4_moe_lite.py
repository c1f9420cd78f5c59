"""GLM-4.7-Flash: DeepSeek-V3 with a config that lists its dense layers."""

from refold.spellings import (
    Family,
    Spelling,
    gguf,
    hf,
    latent,
    megatron,
    mlx,
    parts,
    unused,
    written,
)

GLM4_MOE_LITE = Family(
    name="glm4_moe_lite",
    architecture="Glm4MoeLiteForCausalLM",
    releases=("GLM-4.7-Flash",),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.latent_attention(), parts.MLP_NORM),
        parts.dense_where_listed(parts.SIGMOID_MIXTURE),
        mtp=(
            "num_nextn_predict_layers",
            ((parts.ATTN_NORM, parts.latent_attention(), parts.MLP_NORM), parts.SIGMOID_MIXTURE),
        ),
    ),
    defaults={
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "hidden_act": "silu",
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 20,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "moe_intermediate_size": 1536,
        "num_local_experts": 64,
        "num_experts_per_tok": 4,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
        "norm_topk_prob": True,
        "rope_interleave": True,
        "num_nextn_predict_layers": 1,
        "mlp_layer_types": None,
    },
    biases={"q_down kv_down k_rope o": "attention_bias"},
    renamed={"n_routed_experts": "num_local_experts"},
    derive=lambda facts: parts.mlp_kinds(facts, 1),
    hf=Spelling(
        engine="models/glm4_moe_lite",
        rows=hf.DECODER | hf.MTP | latent.HF_ROWS | hf.SHARED_EXPERTS | hf.ROUTER,
        forms=hf.EXPERT_FORMS,
        keys=latent.SIGMOID_ROUTER_KEYS,
    ),
    gguf=Spelling(
        name="deepseek2",
        engine="src/models/deepseek2.cpp",
        borrowed=True,
        rows=gguf.DECODER | gguf.EXPERTS | latent.GGUF_ROWS | gguf.MTP,
        older=(latent.GGUF_JOINED_KV, gguf.FUSED_EXPERTS),
        mtp_if_asked=gguf.NO_MTP_IN_9222,
        keys={**latent.GGUF_KEYS, **gguf.SIGMOID_ROUTING, **gguf.LISTED_DENSE},
        assumes={
            **latent.ALL_HEADS,
            "rope_interleave": True,
            "mlp_layer_types": unused(),
            **latent.GGUF_WHOLE_QUERY_BY_DEPTH,
            **latent.GGUF_ASSUMES,
            **gguf.SOME_GROUPS,
            **gguf.A_SHARED_EXPERT,
        },
    ),
    mlx=Spelling(
        engine="models/glm4_moe_lite.py",
        rows=hf.DECODER
        | latent.HF_ROWS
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
        assumes={
            "rope_interleave": True,
            "mlp_bias": None,
            **mlx.DENSE_LAYERS_FIRST,
            **mlx.SMALL_EPS,
        },
        head="stored",
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | latent.MEGATRON_ROWS | megatron.EXPERTS | megatron.MTP,
    ),
)

FAMILIES = [GLM4_MOE_LITE]
