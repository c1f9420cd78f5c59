"""MiniCPM3: latent attention, with multipliers that llama.cpp fixes at the release's values."""

from dataclasses import replace

from refold.spellings import (
    Config,
    Family,
    Spelling,
    computed,
    gguf,
    hf,
    int_key,
    kda,
    latent,
    parts,
    rope_type,
    wrong_if,
)


def _derive_facts(facts: Config) -> Config:
    hidden, depth = facts["hidden_size"], facts["num_hidden_layers"]
    usual = {"v_head_dim": hidden // facts["num_attention_heads"], "dim_model_base": hidden}
    return {
        key: facts[key] or value for key, value in (usual | {"scale_depth": depth**0.5}).items()
    }


_LOW_RANK_QUERY = wrong_if(lambda facts: not facts["q_lora_rank"], "needs a low-rank query")

MINICPM3 = Family(
    name="minicpm3",
    architecture="MiniCPM3ForCausalLM",
    releases=("MiniCPM3",),
    tower=parts.decoder((parts.ATTN_NORM, parts.latent_attention(), parts.MLP_NORM), parts.mlp()),
    defaults={
        "vocab_size": 73448,
        "hidden_size": 2560,
        "intermediate_size": 6400,
        "num_hidden_layers": 62,
        "num_attention_heads": 40,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 40,
        "q_lora_rank": 768,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32,
        "v_head_dim": None,
        "scale_emb": 12,
        "scale_depth": 1.4,
        "dim_model_base": 256,
    },
    biases={"q_down kv_down k_rope o": "attention_bias", "gate up down": "mlp_bias"},
    derive=_derive_facts,
    hf=Spelling(
        engine="models/minicpm3",
        rows=hf.DECODER | latent.HF_ROWS,
    ),
    gguf=Spelling(
        engine="src/models/minicpm3.cpp",
        rows=gguf.DECODER | latent.GGUF_ROWS | latent.GGUF_JOINED_KV,
        keys={
            "rope.dimension_count": replace(
                int_key("qk_rope_head_dim", required=True),
                decode=lambda size, f: {
                    "qk_rope_head_dim": size,
                    "qk_nope_head_dim": f["_key"] - size,
                },
            ),
            "attention.q_lora_rank": kda.GGUF_KEYS["attention.q_lora_rank"],
            "attention.kv_lora_rank": kda.GGUF_KEYS["attention.kv_lora_rank"],
            "attention.head_count_kv": computed(lambda facts: facts["num_attention_heads"]),
            # Keys are read in order, and the size of the rotary part comes later.
            "attention.key_length": replace(
                int_key("qk_nope_head_dim", required=True),
                encode=lambda facts: facts["qk_nope_head_dim"] + facts["qk_rope_head_dim"],
                decode=lambda size, _: {"_key": size},
            ),
            "attention.value_length": int_key("v_head_dim"),
        },
        assumes={
            **latent.ALL_HEADS,
            "q_lora_rank": _LOW_RANK_QUERY,
            **latent.PLAIN_SCALE,
            **gguf.SMALL_EPS,
        },
        rope_scalings=("longrope",),
    ),
    mlx=Spelling(
        engine="models/minicpm3.py",
        rows=hf.DECODER | latent.HF_ROWS,
        assumes={
            "v_head_dim": lambda facts: facts["hidden_size"] // facts["num_attention_heads"],
            "rope_type": wrong_if(
                lambda facts: rope_type(facts["rope_scaling"]) != "longrope", "needs LongRoPE"
            ),
            **latent.PLAIN_SCALE,
            "mlp_bias": False,
            "q_lora_rank": _LOW_RANK_QUERY,
        },
        head="stored",  # it divides by dim_model_base only before a head of its own
        rope_scalings=("longrope",),
    ),
)

FAMILIES = [MINICPM3]
