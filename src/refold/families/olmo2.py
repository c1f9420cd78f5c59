"""OLMo 2: norms only after each sublayer, and on q and k across all heads."""

from refold.spellings import Family, Spelling, gguf, hf, mlc, mlx, parts

OLMO2 = Family(
    name="olmo2",
    architecture="Olmo2ForCausalLM",
    releases=("OLMo 2",),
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
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
    },
    biases={"q k v o": "attention_bias"},
    hf=Spelling(
        engine="models/olmo2",
        rows=hf.DECODER | hf.OUTPUT_NORMS,
    ),
    gguf=Spelling(
        engine="src/models/olmo2.cpp",
        # With a window it is OLMo 3.
        claims=lambda keys: not keys.get("attention.sliding_window"),
        rows=gguf.DECODER,
        assumes=gguf.EVEN_HEADS,
        head="stored",
    ),
    mlx=Spelling(
        engine="models/olmo2.py",
        rows=hf.DECODER | hf.OUTPUT_NORMS,
        engine_keys={"mlp_bias": False},
        rope_scalings=mlx.ANY_SCALING,
    ),
    mlc=Spelling(
        name="olmo2",
        engine="model/olmo2/olmo2_model.py",
        rows=mlc.DECODER | mlc.OUTPUT_NORMS,
        keys={
            **mlc.fields(
                "head_dim num_key_value_heads rms_norm_eps hidden_act tie_word_embeddings"
            ),
            **mlc.BASE,
            **mlc.one_scaling("llama3", "rope_type"),
        },
        assumes=mlc.HEADS_DIVIDE_HIDDEN,
    ),
)

FAMILIES = [OLMO2]
