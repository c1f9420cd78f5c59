"""OLMoE: experts in every layer, and norms on q and k across all heads."""

from refold.spellings import Family, Spelling, gguf, hf, mlx, parts

OLMOE = Family(
    name="olmoe",
    architecture="OlmoeForCausalLM",
    releases=("OLMoE",),
    tower=parts.decoder(
        parts.ATTN_NORM, parts.attention(qk_norm="all heads"), parts.MLP_NORM, parts.experts()
    ),
    defaults={
        "vocab_size": 50304,
        "hidden_size": 2048,
        "intermediate_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_local_experts": 64,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "clip_qkv": None,
    },
    biases={"q k v o": "attention_bias"},
    renamed={"num_experts": "num_local_experts"},
    hf=Spelling(
        engine="models/olmoe",
        rows=hf.DECODER | hf.ROUTER,
        forms=hf.EXPERT_FORMS,
    ),
    gguf=Spelling(
        engine="src/models/olmoe.cpp",
        rows=gguf.DECODER | gguf.EXPERTS,
        keys=gguf.EXPERT_COUNTS,
        assumes={**gguf.EVEN_HEADS, **gguf.UNGROUPED_HEADS},
        head="stored",
        biases="",
    ),
    mlx=Spelling(
        engine="models/olmoe.py",
        rows=hf.DECODER | mlx.EXPERTS | hf.ROUTER,
        engine_keys={"mlp_bias": False},
        assumes={"clip_qkv": None},
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [OLMOE]
