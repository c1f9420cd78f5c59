"""EXAONE 4: norms only after each sublayer. If it has windows, positions are only inside them."""

from refold.spellings import (
    Config,
    Family,
    Spelling,
    gguf,
    hf,
    layer_keys,
    mlx,
    parts,
    written,
    wrong_if,
)

POSITIONS = parts.rotary_where(
    lambda facts: not facts["sliding_window"] or parts.of_kind(parts.SLIDING)(facts),
    "sliding_window_pattern",
)


def list_layer_types(facts: Config) -> Config:
    """Return the kinds of layers, from a period or from a pattern such as `LLLG`."""
    pattern = facts.get("sliding_window_pattern") or 4
    period = len(pattern) if isinstance(pattern, str) else pattern
    return {"layer_types": parts.full_every(period if facts["sliding_window"] else 1, facts)}


def _spell_pattern(facts: Config) -> str | None:
    kinds = "".join("L" if kind == parts.SLIDING else "G" for kind in facts["layer_types"])
    return kinds if facts["sliding_window"] else None


_WINDOWED_DEPTH = 64  # llama.cpp gives windows to a model of this depth, and to no other

EXAONE4 = Family(
    name="exaone4",
    architecture="Exaone4ForCausalLM",
    releases=("EXAONE 4",),
    tower=parts.decoder(
        parts.attention(qk_norm="shared", positions=POSITIONS),
        parts.ATTN_OUT_NORM,
        parts.mlp(),
        parts.MLP_OUT_NORM,
    ),
    defaults={
        "vocab_size": 102400,
        "hidden_size": 4096,
        "intermediate_size": 16384,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "layer_types": None,
    },
    derive=list_layer_types,
    layer_keys={"sliding_window_pattern": layer_keys.period_unless("layer_types")},
    hf=Spelling(
        engine="models/exaone4",
        rows=hf.DECODER | hf.OUTPUT_NORMS,
    ),
    gguf=(
        Spelling(
            engine="src/models/exaone4.cpp",
            when=lambda facts: facts["num_hidden_layers"] == _WINDOWED_DEPTH,
            claims=lambda keys: keys.get("block_count") == _WINDOWED_DEPTH,
            rows=gguf.DECODER,
            keys=gguf.windows(4, 4096),
            assumes={
                **gguf.EVEN_HEADS,
                "num_hidden_layers": wrong_if(
                    lambda facts: (
                        bool(facts["sliding_window"])
                        != (facts["num_hidden_layers"] == _WINDOWED_DEPTH)
                    ),
                    "has sliding windows if, and only if, there are 64 layers",
                ),
            },
            rope_scalings=("llama3",),
        ),
        Spelling(
            engine="src/models/exaone4.cpp",
            rows=gguf.DECODER,
            assumes={
                "sliding_window": None,
                "layer_types": lambda facts: [parts.FULL] * facts["num_hidden_layers"],
                **gguf.EVEN_HEADS,
                "num_hidden_layers": wrong_if(
                    lambda facts: (
                        bool(facts["sliding_window"])
                        != (facts["num_hidden_layers"] == _WINDOWED_DEPTH)
                    ),
                    "has sliding windows if, and only if, there are 64 layers",
                ),
            },
            rope_scalings=("llama3",),
        ),
    ),
    mlx=Spelling(
        engine="models/exaone4.py",
        rows=hf.DECODER | hf.OUTPUT_NORMS,
        keys={"sliding_window_pattern": written(_spell_pattern)},
        assumes={
            "kinds_of_layer": wrong_if(
                lambda facts: facts["sliding_window"] and len(set(facts["layer_types"])) < 2,
                "needs a layer with the sliding window and one without",
            )
        },
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [EXAONE4]
