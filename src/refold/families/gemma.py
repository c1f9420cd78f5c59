"""Gemma: norms that multiply by 1 + w, a scaled embedding, and GELU."""

from refold.spellings import Family, Spelling, gguf, hf, mlc, parts, rtp_llm, written

# Gemma 1 and 2 have this key beside the one that every family has.
BOTH_WAYS = parts.Part(
    derive=lambda facts: {parts.CAUSAL: False} if facts.get("use_bidirectional_attention") else {},
    restated=("use_bidirectional_attention",),
)


def gemma_decoder(*layer: parts.Parts) -> parts.Tower:
    return parts.decoder(
        *layer, norms=parts.rms_norms(offset=1.0), embedding=parts.SCALED_EMBEDDING
    )


GEMMA = Family(
    name="gemma",
    architecture="GemmaForCausalLM",
    releases=("Gemma", "CodeGemma"),
    tower=gemma_decoder(parts.ATTN_NORM, parts.attention(), BOTH_WAYS, parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 256000,
        "hidden_size": 3072,
        "intermediate_size": 24576,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 16,
        "head_dim": 256,
    },
    biases={"q k v o": "attention_bias"},
    # The released configs say `gelu` and mean the approximation.
    derive=lambda facts: (
        {"hidden_act": "gelu_pytorch_tanh"} if facts["hidden_act"] == "gelu" else {}
    ),
    hf=Spelling(engine="models/gemma", rows=hf.DECODER),
    gguf=Spelling(
        engine="src/models/gemma.cpp",
        rows=gguf.DECODER,
        head="tied",
    ),
    mlx=Spelling(
        engine="models/gemma.py",
        rows=hf.DECODER,
        assumes={"attention_bias": False},
        head="tied",
    ),
    mlc=Spelling(
        name="gemma",
        engine="model/gemma/gemma_model.py",
        rows=mlc.DECODER,
        keys={
            **mlc.fields("head_dim num_key_value_heads rms_norm_eps"),
            **mlc.BASE,
            "attention_bias": written(False),
            "hidden_activation": written("gelu_pytorch_tanh"),
        },
        head="tied",
    ),
    rtp_llm=Spelling(
        name="gemma",
        engine="models/llama.py",
        rows=rtp_llm.DECODER,
        keys=rtp_llm.SCALED,
    ),
)

FAMILIES = [GEMMA]
