"""Granite: a Llama with four multipliers."""

from refold.spellings import ABSENT, ConfigKey, Family, Spelling, gguf, granite, hf, mlx, parts

# In Granite 4 Vision: for each layer, the number of the projector that adds to its input, or -1.
STREAMS = "deepstack_mapping"

GRANITE = Family(
    name="granite",
    architecture="GraniteForCausalLM",
    releases=("Granite 3",),
    other_names=("granite4_vision_text",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
        parts.MLP_NORM,
        parts.mlp(),
        parts.Part(restated=(STREAMS,)),
    ),
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "logits_scaling": 1.0,
    },
    biases={"q k v o": "attention_bias", "gate up down": "mlp_bias"},
    hf=Spelling(engine="models/granite", rows=hf.DECODER),
    gguf=Spelling(
        engine="src/models/granite.cpp",
        rows=gguf.DECODER | gguf.INTERLEAVED_QK,
        keys={
            **granite.GGUF_KEYS,
            STREAMS: ConfigKey(STREAMS, list, encode=lambda facts: facts.get(STREAMS) or ABSENT),
        },
        biases="q k v o gate up down",
        rope_scalings=("llama3", "longrope"),
    ),
    mlx=Spelling(
        engine="models/granite.py",
        rows=hf.DECODER,
        types={"o": mlx.EIGHT_BITS, "down": mlx.EIGHT_BITS, "head": mlx.EIGHT_BITS},
        assumes=mlx.EVEN_HEADS,
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [GRANITE]
