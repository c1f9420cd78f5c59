"""Nemotron and Minitron: LayerNorms that multiply by 1 + w, half rotary, and a squared ReLU."""

from dataclasses import replace

from refold.spellings import Family, Spelling, gguf, hf, parts

NEMOTRON = Family(
    name="nemotron",
    architecture="NemotronForCausalLM",
    releases=("Nemotron-4", "Minitron"),
    tower=parts.decoder(
        parts.ALWAYS_CAUSAL,
        parts.ATTN_NORM,
        parts.attention(),
        parts.MLP_NORM,
        parts.mlp(gated=False),
        norms=replace(parts.LAYER_NORMS, code={**parts.LAYER_NORMS.code, "norm_offset": 1.0}),
    ),
    defaults={
        "vocab_size": 256000,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 32,
        "num_attention_heads": 48,
        "hidden_act": "relu2",
        "max_position_embeddings": 4096,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "layer_norm_eps": 1e-05,
        "partial_rotary_factor": 0.5,
    },
    biases={
        "q k v o": "attention_bias",
        "up down": "mlp_bias",
        "attn_norm mlp_norm final_norm": True,
    },
    renamed={"norm_eps": "layer_norm_eps"},
    hf=Spelling(engine="models/nemotron", rows=hf.DECODER),
    gguf=Spelling(
        engine="src/models/nemotron.cpp",
        rows=gguf.DECODER,
        assumes=gguf.EVEN_HEADS,
        head="stored",
        biases="q k v o up down",
    ),
    mlx=Spelling(
        engine="models/nemotron.py",
        rows=hf.DECODER,
        rope_scalings=("linear",),
    ),
)

FAMILIES = [NEMOTRON]
