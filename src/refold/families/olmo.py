"""The first OLMo: a Llama whose LayerNorms have no weights, and that may clamp q, k and v."""

from dataclasses import replace

from refold.spellings import (
    ABSENT,
    Family,
    Spelling,
    Unsupported,
    computed,
    float_key,
    gguf,
    hf,
    parts,
    zero_is,
)

_NORMS = parts.Part(code={"norm_kind": "layer_norm without weights"})

OLMO = Family(
    name="olmo",
    architecture="OlmoForCausalLM",
    releases=("OLMo",),
    tower=parts.decoder(parts.attention(), parts.mlp(), norms=_NORMS, head=parts.HEAD),
    defaults={
        "vocab_size": 50304,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "clip_qkv": None,
    },
    biases={"q k v o": "attention_bias"},
    hf=Spelling(engine="models/olmo", rows=hf.DECODER),
    gguf=Spelling(
        engine="src/models/olmo.cpp",
        rows=gguf.DECODER | gguf.INTERLEAVED_QK,
        keys={
            "attention.layer_norm_epsilon": computed(1e-05, float),
            "attention.clamp_kqv": replace(
                zero_is(None, float_key("clip_qkv")),
                encode=lambda facts: facts["clip_qkv"] or ABSENT,
            ),
            "tokenizer.ggml.pre": gguf.pre_tokenizer("olmo"),
        },
        assumes=gguf.EVEN_HEADS,
    ),
    mlx=Unsupported("mlx-lm knows only its original form, with other names"),
)

FAMILIES = [OLMO]
