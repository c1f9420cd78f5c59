"""DeepSeek-V3 and Kimi K2: latent attention, leading dense layers, and an MTP layer."""

from refold.spellings import (
    Document,
    Family,
    Spelling,
    gguf,
    hf,
    latent,
    layer_keys,
    megatron,
    mlc,
    mlx,
    parts,
)


def find_gating(keys: Document) -> int | None:
    """Return how a file scores experts. llama.cpp knows GLM-4.7-Flash by its sizes."""
    flash = keys.get("block_count") in (47, 48) and keys.get("vocab_size") == 154880
    gating = keys.get("expert_gating_func") or (gguf.SIGMOID if flash else gguf.SOFTMAX)
    return gating if keys.get("expert_count") else None


DEEPSEEK_V3 = Family(
    name="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    releases=("DeepSeek-V3", "DeepSeek-R1", "Kimi K2"),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.latent_attention(), parts.MLP_NORM),
        parts.dense_first(parts.SIGMOID_MIXTURE),
        mtp=(
            "num_nextn_predict_layers",
            ((parts.ATTN_NORM, parts.latent_attention(), parts.MLP_NORM), parts.SIGMOID_MIXTURE),
        ),
    ),
    defaults={
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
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
        "rope_interleave": True,
        "num_nextn_predict_layers": 1,
    },
    biases={"q_down kv_down k_rope o": "attention_bias"},
    renamed={"n_routed_experts": "num_local_experts"},
    layer_keys={"first_k_dense_replace": layer_keys.leading},
    other_names=("kimi_k2",),
    hf=Spelling(
        engine="models/deepseek_v3",
        rows=hf.DECODER | hf.MTP | latent.HF_ROWS | hf.SHARED_EXPERTS | hf.ROUTER,
        forms=hf.EXPERT_FORMS,
        keys=latent.SIGMOID_ROUTER_KEYS,
    ),
    gguf=Spelling(
        name="deepseek2",
        engine="src/models/deepseek2.cpp",
        claims=lambda keys: find_gating(keys) == gguf.SIGMOID,
        rows=gguf.DECODER | gguf.EXPERTS | latent.GGUF_ROWS | gguf.MTP,
        older=(latent.GGUF_JOINED_KV, gguf.FUSED_EXPERTS),
        mtp_if_asked=gguf.NO_MTP_IN_9222,
        keys={**latent.GGUF_KEYS, **gguf.SIGMOID_ROUTING},
        assumes={
            **latent.ALL_HEADS,
            "rope_interleave": True,
            **latent.GGUF_WHOLE_QUERY_BY_DEPTH,
            **latent.GGUF_ASSUMES,
            **gguf.SOME_GROUPS,
            **gguf.A_SHARED_EXPERT,
        },
    ),
    mlx=Spelling(
        engine="models/deepseek_v3.py",
        rows=hf.DECODER
        | latent.HF_ROWS
        | hf.SHARED_EXPERTS
        | mlx.EXPERTS
        | hf.ROUTER
        | latent.MLX_SPLIT_KV,
        types={"router": mlx.FLOAT},
        keys=latent.SIGMOID_ROUTER_KEYS,
        engine_keys={"moe_layer_freq": 1},
        assumes={"rope_interleave": True},
        head="stored",
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | latent.MEGATRON_ROWS | megatron.EXPERTS | megatron.MTP,
    ),
    mlc=Spelling(
        name="deepseek_v3",
        engine="model/deepseek_v2/deepseek_v2_model.py",
        rows=mlc.DECODER | mlc.EXPERTS | latent.MLC_ROWS,
        types={"selection_bias": mlc.FLOAT32},
        keys={**latent.MLC_KEYS, **latent.SIGMOID_ROUTER_KEYS},
        assumes={
            **latent.MLC_ASSUMES,
            "rope_interleave": True,
            "num_nextn_predict_layers": 0,
            "norm_topk_prob": lambda f: f["norm_topk_prob"] and f["num_experts_per_tok"] > 1,
        },
        head="stored",
    ),
)

FAMILIES = [DEEPSEEK_V3]
