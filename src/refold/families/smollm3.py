"""SmolLM3: a Llama with no positions in every fourth layer."""

from refold.spellings import Config, Family, Spelling, gguf, hf, layer_keys, mlx, parts


def _derive_facts(facts: Config) -> Config:
    """Fill in the lists by layer. `no_rope_layers` has a 1 for each layer that does rotate."""
    period, depth = facts["no_rope_layer_interval"], facts["num_hidden_layers"]
    rotates = facts["no_rope_layers"] or [int((i + 1) % period > 0) for i in range(depth)]
    other = parts.SLIDING if facts["use_sliding_window"] and facts["sliding_window"] else parts.FULL
    kinds = facts["layer_types"] or [parts.FULL if flag else other for flag in rotates[:depth]]
    return {"no_rope_layers": rotates[:depth], "layer_types": kinds}


SMOLLM3 = Family(
    name="smollm3",
    architecture="SmolLM3ForCausalLM",
    releases=("SmolLM3",),
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06,
        "rope_theta": 2000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
    },
    biases={"q k v o": "attention_bias", "gate up down": "mlp_bias"},
    derive=_derive_facts,
    layer_keys={"no_rope_layer_interval": layer_keys.period_unless("no_rope_layers")},
    hf=Spelling(engine="models/smollm3", rows=hf.DECODER),
    gguf=Spelling(
        engine="src/models/smollm3.cpp",
        rows=gguf.DECODER | gguf.INTERLEAVED_QK,
    ),
    mlx=Spelling(
        engine="models/smollm3.py",
        rows=hf.DECODER,
        assumes=mlx.NO_WINDOW,
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [SMOLLM3]
