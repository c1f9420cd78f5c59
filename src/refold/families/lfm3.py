"""LFM3: LFM2's short convolutions, gated attention with and without a window, and four norms."""

from dataclasses import replace

from refold.families.lfm2 import GGUF_CONVOLUTION, HF_ROWS
from refold.spellings import (
    Config,
    Facts,
    Family,
    Spelling,
    gguf,
    int_key,
    parts,
    rope_type,
    with_rope_by_layer_type,
    wrong_if,
)

_ATTENTION = (parts.attention(qk_norm="shared"), parts.head_gate("sigmoid"), parts.LOCAL_ROTARY)


def _derive_facts(facts: Config) -> Config:
    cycle = (parts.SLIDING, "conv", parts.FULL, "conv")
    kinds = ["conv", *(cycle[layer % 4] for layer in range(1, facts["num_hidden_layers"]))]
    return {"layer_types": facts["layer_types"] or kinds, "hidden_act": "silu"}


def _decode_attending(flags: list[bool], _: Facts) -> Config:
    return {"layer_types": [parts.FULL if flag else "conv" for flag in flags]}


def _decode_sliding(flags: list[bool], facts: Facts) -> Config:
    kinds = zip(facts["layer_types"], flags, strict=True)
    return {"layer_types": [parts.SLIDING if slides else kind for kind, slides in kinds]}


LFM3 = Family(
    name="lfm3",
    architecture="Lfm3ForCausalLM",
    releases=("LFM3",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.When(parts.recurs, parts.SHORT_CONVOLUTION, _ATTENTION),
        parts.ATTN_OUT_NORM,
        parts.MLP_NORM,
        parts.mlp(),
        parts.MLP_OUT_NORM,
    ),
    defaults={
        "vocab_size": 128000,
        "hidden_size": 2048,
        "intermediate_size": 7680,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-05,
        "rope_theta": 1000000.0,
        "rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
        "rope_local_base_freq": 10000.0,
        "rope_local_scaling": None,
        "tie_word_embeddings": True,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "layer_types": None,
        "use_sandwich_norm": True,
        "use_attention_gate": True,
    },
    biases={
        "q k v o": "attention_bias",
        "conv_in_gate conv_out_gate conv_in conv conv_out": "conv_bias",
    },
    optional={"attn_out_norm mlp_out_norm": "use_sandwich_norm", "head_gate": "use_attention_gate"},
    renamed={"norm_eps": "rms_norm_eps"},
    derive=_derive_facts,
    hf=Spelling(
        engine="models/lfm3",
        rows=HF_ROWS
        | {
            "model.layers.{layer}.self_attn.q_norm": "q_norm",
            "model.layers.{layer}.self_attn.k_norm": "k_norm",
            "model.layers.{layer}.self_attn.gate_proj": "head_gate",
            "model.layers.{layer}.self_attn.o_proj": "o",
            "model.layers.{layer}.post_operator_norm": "attn_out_norm",
            "model.layers.{layer}.post_ffn_norm": "mlp_out_norm",
        },
        older=({"model.layers.{layer}.self_attn.g_proj": "head_gate"},),
        state_dict="older",
        respell=with_rope_by_layer_type,
    ),
    gguf=Spelling(
        engine="src/models/lfm3.cpp",
        claims=gguf.has_one_size,
        rows=gguf.DECODER | GGUF_CONVOLUTION | {"blk.{layer}.attn_gate": "head_gate"},
        keys={
            **gguf.attention_layers(_decode_attending),
            "attention.sliding_window_pattern": replace(
                gguf.SLIDING_LAYERS, decode=_decode_sliding
            ),
            "attention.sliding_window": gguf.WINDOW,
            "rope.freq_base_swa": gguf.SLIDING_BASE,
            "shortconv.l_cache": int_key("conv_L_cache", required=True),
        },
        assumes={
            **gguf.A_SLIDING_LAYER,
            "use_attention_gate": wrong_if(
                lambda facts: not facts["use_attention_gate"], "needs a gate on attention"
            ),
            "rope_type": wrong_if(
                lambda facts: rope_type(facts["rope_scaling"]) != "proportional",
                "needs the rope type proportional in the layers with full attention",
            ),
        },
        rope_scalings=("proportional",),
    ),
)

FAMILIES = [LFM3]
