"""StarCoder2: Llama's names, with LayerNorm, biases and no gate."""

from refold.spellings import Family, Spelling, gguf, hf, mlx, parts

_HF_ROWS = hf.DECODER | {
    "model.layers.{layer}.mlp.c_fc": "up",
    "model.layers.{layer}.mlp.c_proj": "down",
}

STARCODER2 = Family(
    name="starcoder2",
    architecture="Starcoder2ForCausalLM",
    releases=("StarCoder2",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
        parts.MLP_NORM,
        parts.mlp(gated=False),
        norms=parts.LAYER_NORMS,
    ),
    defaults={
        "vocab_size": 49152,
        "hidden_size": 3072,
        "intermediate_size": 12288,
        "num_hidden_layers": 30,
        "num_attention_heads": 24,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 4096,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 2,
        "sliding_window": None,
        "use_bias": True,
        "layer_norm_eps": 1e-05,
    },
    biases={"attn_norm mlp_norm final_norm": True, "q k v o up down": "use_bias"},
    renamed={"norm_epsilon": "layer_norm_eps"},
    hf=Spelling(engine="models/starcoder2", rows=_HF_ROWS),
    gguf=Spelling(
        engine="src/models/starcoder2.cpp",
        rows=gguf.DECODER,
        assumes={**gguf.EVEN_HEADS, "use_bias": gguf.needs_biases("use_bias")},
        biases="q k v o up down",
    ),
    mlx=Spelling(
        engine="models/starcoder2.py",
        rows=_HF_ROWS,
        assumes={**mlx.EVEN_HEADS, "use_bias": True, **mlx.NO_WINDOW},
    ),
)

FAMILIES = [STARCODER2]
