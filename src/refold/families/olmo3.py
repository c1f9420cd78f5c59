"""OLMo 3: OLMo 2 with a window in three layers of four, whose positions are never scaled."""

from refold.spellings import Config, Family, Spelling, gguf, hf, mlx, parts, with_rope_by_layer_type


def _respell_config(config: Config, facts: Config) -> Config:
    """Add the rope of each kind of layer where transformers 5 would use its own default.

    transformers 4 reads only the flat keys, so they stay.
    """
    usual = facts["rope_local_base_freq"] == 500000.0 and not facts["rope_local_scaling"]
    return config if usual else config | with_rope_by_layer_type(config, facts)


OLMO3 = Family(
    name="olmo3",
    architecture="Olmo3ForCausalLM",
    releases=("OLMo 3",),
    tower=parts.decoder(
        parts.attention(qk_norm="all heads"), parts.ATTN_OUT_NORM, parts.mlp(), parts.MLP_OUT_NORM
    ),
    defaults={
        "vocab_size": 50304,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-05,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "sliding_window": 4096,
        "layer_types": None,
        "rope_local_base_freq": None,
        "rope_local_scaling": None,
    },
    biases={"q k v o": "attention_bias"},
    derive=lambda f: {
        "layer_types": parts.full_every(4, f),
        "rope_local_base_freq": f["rope_local_base_freq"] or f["rope_theta"],
    },
    hf=Spelling(
        engine="models/olmo3",
        rows=hf.DECODER | hf.OUTPUT_NORMS,
        respell=_respell_config,
    ),
    gguf=Spelling(
        name="olmo2",
        engine="src/models/olmo2.cpp",
        claims=lambda keys: bool(keys.get("attention.sliding_window")),
        rows=gguf.DECODER,
        keys=gguf.windows(4),
        assumes={**gguf.EVEN_HEADS, **gguf.A_SLIDING_LAYER},
        head="stored",
    ),
    mlx=Spelling(
        engine="models/olmo3.py",
        rows=hf.DECODER | hf.OUTPUT_NORMS,
        assumes={
            "rope_local_base_freq": lambda facts: facts["rope_theta"],
            "rope_local_scaling": None,
            **mlx.BOTH_KINDS_OF_LAYER,
        },
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [OLMO3]
