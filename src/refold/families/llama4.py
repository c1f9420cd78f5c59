"""Llama 4: attention in chunks, layers without rotary positions, and experts every few layers."""

from refold.spellings import (
    OUTSIDE,
    Assumption,
    Config,
    ConfigKey,
    Facts,
    Family,
    Spelling,
    computed,
    gguf,
    hf,
    int_key,
    join,
    layer_keys,
    mlc,
    mlx,
    parts,
    rope_type,
    stack,
    transposed,
    within,
    written,
    wrong_if,
)

_UNSCALED = {
    "rope_type": "llama3",
    "factor": 1.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_CHUNKS = parts.Part(restate=lambda facts: {"chunked": parts.of_kind("chunked_attention")(facts)})


def _derive_facts(facts: Config) -> Config:
    layers, step = range(facts["num_hidden_layers"]), facts["interleave_moe_layer_step"]
    usual = [int((i + 1) % facts["no_rope_layer_interval"] != 0) for i in layers]
    rotates, chunk = (
        facts["no_rope_layers"] or usual,
        facts["attention_chunk_size"],
    )  # in that list, 1 means that it does
    return {
        "no_rope_layers": rotates,
        "attention_chunk_size": chunk,
        "attn_temperature_tuning": bool(facts["attn_temperature_tuning"]),
        "layer_types": facts["layer_types"]
        or ["chunked_attention" if r and chunk else parts.FULL for r in rotates],
        "moe_layers": list(layers[step - 1 :: step])
        if facts["moe_layers"] is None
        else facts["moe_layers"],
    }


def _untuned_tokens(facts: Config) -> int:
    """Return how many tokens come before the first whose query is scaled, here or in llama.cpp."""
    return int(min(facts["floor_scale"], 8192) - 1)


_HF_ROWS = (
    hf.DECODER
    | hf.INTERLEAVED_QK
    | {
        "model.layers.{layer}.feed_forward.router": "router",
        "model.layers.{layer}.feed_forward.gate_proj": "gate",
        "model.layers.{layer}.feed_forward.up_proj": "up",
        "model.layers.{layer}.feed_forward.down_proj": "down",
        "model.layers.{layer}.feed_forward.shared_expert.gate_proj": "shared_gate",
        "model.layers.{layer}.feed_forward.shared_expert.up_proj": "shared_up",
        "model.layers.{layer}.feed_forward.shared_expert.down_proj": "shared_down",
    }
)


def _count_unchunked(facts: Config) -> int:
    return int(facts["attention_chunk_size"])


def _encode_mlc_scaling(facts: Facts) -> Config:
    """Return the scaling under `rope_type`. MLC fails without one, so none becomes a factor of 1."""
    scaling = facts["rope_scaling"]
    return scaling | {"rope_type": "llama3"} if rope_type(scaling) == "llama3" else _UNSCALED


def _decode_mlc_scaling(scaling: Config, _: Facts) -> Config:
    return {"rope_scaling": None if scaling == _UNSCALED else scaling}


LLAMA4 = Family(
    name="llama4_text",
    architecture="Llama4ForCausalLM",
    releases=("Llama 4",),
    tower=parts.decoder(
        (
            parts.ATTN_NORM,
            parts.attention(
                positions=parts.rotary_where(
                    lambda f: f["no_rope_layers"][f[parts.LAYER]], "no_rope_layers"
                )
            ),
        ),
        (_CHUNKS, parts.MLP_NORM),
        parts.When(
            lambda f: f[parts.LAYER] in f["moe_layers"],
            (
                parts.experts(scoring_func="sigmoid of the input"),
                parts.shared_expert("intermediate_size"),
            ),
            parts.mlp("intermediate_size_mlp"),
        ),
    ),
    defaults={
        "vocab_size": 202048,
        "hidden_size": 5120,
        "intermediate_size": 8192,
        "num_hidden_layers": 48,
        "num_attention_heads": 40,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "attention_chunk_size": 8192,
        "attn_temperature_tuning": True,
        "floor_scale": 8192,
        "attn_scale": 0.1,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "intermediate_size_mlp": 16384,
        "use_qk_norm": True,
        "layer_types": None,
        "interleave_moe_layer_step": 1,
        "moe_layers": None,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    },
    biases={"q k v o": "attention_bias"},
    derive=_derive_facts,
    layer_keys={
        "moe_layers": layer_keys.numbers,
        "interleave_moe_layer_step": layer_keys.period,
        "no_rope_layer_interval": layer_keys.period_unless("no_rope_layers"),
    },
    hf=Spelling(
        engine="models/llama4",
        rows=_HF_ROWS,
        forms={
            "fused": {
                "model.layers.{layer}.feed_forward.experts.gate_up_proj{|}": stack(
                    transposed(join("expert_gate expert_up"))
                ),
                "model.layers.{layer}.feed_forward.experts.down_proj{|}": stack(
                    transposed("expert_down")
                ),
            },
            # As in its quantized releases.
            "split": {
                "model.layers.{layer}.feed_forward.experts.{expert}.gate_proj": "expert_gate",
                "model.layers.{layer}.feed_forward.experts.{expert}.up_proj": "expert_up",
                "model.layers.{layer}.feed_forward.experts.{expert}.down_proj": "expert_down",
            },
        },
        assumes=hf.NO_SPLIT_EXPERTS,
    ),
    gguf=Spelling(
        name="llama4",
        engine="src/models/llama4.cpp",
        claims=lambda keys: keys.get("attention.sliding_window") != 0,
        rows=gguf.DECODER | gguf.EXPERTS | gguf.INTERLEAVED_QK,
        keys={
            **gguf.EXPERT_SIZES,
            "feed_forward_length": int_key("intermediate_size_mlp", required=True),
            "expert_feed_forward_length": int_key("intermediate_size", required=True),
            "interleave_moe_layer_step": ConfigKey(
                "interleave_moe_layer_step",
                int,
                encode=lambda facts: [*facts["moe_layers"], -1][0] + 1,
            ),
            "attention.sliding_window_pattern": computed(4),
            "tokenizer.ggml.pre": gguf.pre_tokenizer("llama4"),
        },
        assumes={
            "use_qk_norm": lambda facts: facts["num_local_experts"] != 128,
            "attention_chunk_size": within(
                8192, lambda f: min(f["attention_chunk_size"] or 8192, 8192)
            ),
            "attn_temperature_tuning": within(True, _untuned_tokens),
            "floor_scale": within(8192, _untuned_tokens),
            "attn_scale": within(0.1, _untuned_tokens),
        },
        rope_scalings=("llama3",),
    ),
    mlx=Spelling(
        name="llama4",
        engine="models/llama4.py",
        rows=_HF_ROWS
        | {
            "model.layers.{layer}.feed_forward.experts.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.feed_forward.experts.up_proj": stack("expert_up"),
            "model.layers.{layer}.feed_forward.experts.down_proj": stack("expert_down"),
        },
        prefixes=OUTSIDE,
        assumes={
            "moe_layers": None,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
            "num_experts_per_tok": wrong_if(
                lambda f: f["num_experts_per_tok"] != 1, "gives a token only one expert"
            ),
            **mlx.SMALL_EPS,
            "attention_chunk_size": wrong_if(
                lambda f: not f["attention_chunk_size"], "needs attention in chunks"
            ),
        },
        head="stored",
        rope_scalings=mlx.ANY_SCALING,
    ),
    mlc=Spelling(
        name="llama4",
        engine="model/llama4/llama4_model.py",
        rows=_HF_ROWS
        | {
            "model.layers.{layer}.feed_forward.router.router": "router",
            "model.layers.{layer}.feed_forward.gate_up_proj": join("gate up"),
            "model.layers.{layer}.feed_forward.shared_expert.gate_up_proj": join(
                "shared_gate shared_up"
            ),
            "model.layers.{layer}.feed_forward.experts.gate_up_proj{|}": stack(
                transposed(join("expert_gate expert_up"))
            ),
            "model.layers.{layer}.feed_forward.experts.down_proj{|}": stack(
                transposed("expert_down")
            ),
        },
        keys=mlc.in_text_config(
            {
                **mlc.fields(
                    "head_dim num_key_value_heads rms_norm_eps rope_theta tie_word_embeddings "
                    "use_qk_norm attn_temperature_tuning attn_scale floor_scale no_rope_layers "
                    "num_local_experts num_experts_per_tok interleave_moe_layer_step moe_layers"
                ),
                "rope_scaling": ConfigKey(
                    "rope_scaling", encode=_encode_mlc_scaling, decode=_decode_mlc_scaling
                ),
                "attention_bias": mlc.ATTENTION_BIAS,
                "hidden_act": written("silu"),
            }
        ),
        assumes={
            **mlc.HEADS_DIVIDE_HIDDEN,
            "intermediate_size_mlp": lambda facts: facts["intermediate_size"],
            "attention_chunk_size": within(None, _count_unchunked),
            "chunked": Assumption(harmless=True),  # it differs only where that does
        },
    ),
)

FAMILIES = [LLAMA4]
