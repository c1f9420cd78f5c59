"""Command R7B and Command A: Command-R with windows, and with positions only inside them."""

from refold.spellings import (
    ABSENT,
    ConfigKey,
    Family,
    Spelling,
    float_key,
    gguf,
    hf,
    layer_keys,
    mlx,
    parts,
    rope_type,
    written,
    zero_is,
)

_ATTENTION = parts.attention(
    positions=parts.rotary_where(parts.of_kind(parts.SLIDING), "sliding_window_pattern")
)

COHERE2 = Family(
    name="cohere2",
    architecture="Cohere2ForCausalLM",
    releases=("Command R7B", "Command A"),
    tower=parts.decoder(
        parts.ATTN_NORM, _ATTENTION, parts.mlp(), parts.PARALLEL, norms=parts.LAYER_NORMS
    ),
    defaults={
        "vocab_size": 256000,
        "hidden_size": 8192,
        "intermediate_size": 22528,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "layer_norm_eps": 1e-05,
        "logit_scale": 0.0625,
        "sliding_window": 4096,
        "layer_types": None,
    },
    biases={"q k v o": "attention_bias"},
    derive=lambda facts: {
        "layer_types": parts.full_every(facts.get("sliding_window_pattern") or 4, facts)
    },
    layer_keys={"sliding_window_pattern": layer_keys.period_unless("layer_types")},
    hf=Spelling(
        engine="models/cohere2",
        rows=hf.DECODER | hf.INTERLEAVED_QK,
    ),
    gguf=Spelling(
        engine="src/models/cohere2.cpp",
        rows=gguf.DECODER | gguf.INTERLEAVED_QK,
        keys={
            "context_length": ConfigKey(  # the real one stands under another key
                "max_position_embeddings",
                int,
                encode=lambda f: f.get("model_max_length") or f["max_position_embeddings"] or 2048,
            ),
            "logit_scale": zero_is(1.0, float_key("logit_scale")),
            "rope.scaling.type": written(
                lambda facts: "none" if rope_type(facts["rope_scaling"]) == "default" else ABSENT
            ),
            **gguf.windows(4),
            "tokenizer.ggml.pre": gguf.pre_tokenizer("command-r"),
        },
        assumes={**gguf.EVEN_HEADS, **gguf.A_SLIDING_LAYER},
        head="tied",
    ),
    mlx=Spelling(
        engine="models/cohere2.py",
        rows=hf.DECODER | hf.INTERLEAVED_QK,
        keys={"sliding_window_pattern": written(mlx.count_period)},
        engine_keys={"layer_norm_bias": False},
        assumes={
            **mlx.periodic_layers(),
            **mlx.BOTH_KINDS_OF_LAYER,
            "head_dim": gguf.EVEN_HEADS["head_dim"],
        },
        head="tied",
    ),
)

FAMILIES = [COHERE2]
