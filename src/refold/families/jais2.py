"""Jais 2: Llama's names, with LayerNorm, biases, and a squared ReLU with no gate."""

from refold.spellings import Family, Spelling, gguf, hf, parts

JAIS2 = Family(
    name="jais2",
    architecture="Jais2ForCausalLM",
    releases=("Jais 2",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
        parts.MLP_NORM,
        parts.mlp(gated=False),
        norms=parts.LAYER_NORMS,
    ),
    defaults={
        "vocab_size": 150272,
        "hidden_size": 3328,
        "intermediate_size": 26624,
        "num_hidden_layers": 32,
        "num_attention_heads": 26,
        "hidden_act": "relu2",
        "max_position_embeddings": 8192,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "layer_norm_eps": 1e-05,
        "attention_bias": True,
        "mlp_bias": True,
    },
    biases={
        "q k v o": "attention_bias",
        "up down": "mlp_bias",
        "attn_norm mlp_norm final_norm": True,
    },
    hf=Spelling(engine="models/jais2", rows=hf.DECODER),
    gguf=Spelling(
        engine="src/models/jais2.cpp",
        rows=gguf.DECODER,
        assumes={
            **gguf.EVEN_HEADS,
            **gguf.UNGROUPED_HEADS,
            "attention_bias": gguf.needs_biases("attention_bias"),
            "mlp_bias": gguf.needs_biases("mlp_bias"),
        },
        biases="q k v o up down",
    ),
)

FAMILIES = [JAIS2]
