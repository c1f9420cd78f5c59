"""Hunyuan: norms on q and k after they rotate, and a rope base that `alpha` stretches."""

from refold.spellings import Config, Family, Spelling, gguf, hf, parts, rope_type, wrong_if

ATTENTION = (parts.attention(qk_norm="shared"), parts.Part(code={"qk_norm": "after rotary"}))


def stretch_rope_base(facts: Config) -> Config:
    """Fold `alpha` into the base. With it, `dynamic` scaling is the same at every length."""
    scaling = facts["rope_scaling"]
    if rope_type(scaling) != "dynamic" or not scaling.get("alpha"):
        return {}
    size = facts.get("head_dim") or facts["hidden_size"] // facts["num_attention_heads"]
    base = facts["rope_theta"] * scaling["alpha"] ** (size / (size - 2))
    return {"rope_theta": base, "rope_scaling": None}


_HF_ROWS = hf.DECODER | {
    "model.layers.{layer}.self_attn.query_layernorm": "q_norm",
    "model.layers.{layer}.self_attn.key_layernorm": "k_norm",
}

HUNYUAN_DENSE = Family(
    name="hunyuan_v1_dense",
    architecture="HunYuanDenseV1ForCausalLM",
    releases=("Hunyuan",),
    tower=parts.decoder(parts.ATTN_NORM, ATTENTION, parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 290943,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "head_dim": None,
    },
    biases={"q k v o": "attention_bias"},
    derive=stretch_rope_base,
    hf=Spelling(engine="models/hunyuan_v1_dense", rows=_HF_ROWS),
    gguf=Spelling(
        name="hunyuan-dense",
        engine="src/models/hunyuan-dense.cpp",
        rows=gguf.DECODER,
    ),
    mlx=Spelling(
        engine="models/hunyuan_v1_dense.py",
        rows=_HF_ROWS,
        engine_keys={"use_qk_norm": True},
        assumes={
            "rope_type": wrong_if(
                lambda facts: facts["rope_scaling"] and "alpha" not in facts["rope_scaling"],
                "takes dynamic rope scaling only with an alpha",
            ),
        },
        rope_scalings=("dynamic",),
    ),
)

FAMILIES = [HUNYUAN_DENSE]
