"""Granite with sliding windows and attention sinks, with and without experts.

Each layer has a rotary base of its own, and 0 stands for no positions.
"""

from refold.spellings import (
    ABSENT,
    Config,
    ConfigKey,
    Facts,
    Family,
    Keys,
    Spelling,
    gguf,
    granite,
    hf,
    int_key,
    join,
    parts,
    stack,
)

_BASES = "layer_rope_theta"
_ATTENTION = parts.Varying(
    parts.attention(sinks=True), {"rope_theta": lambda facts: facts[_BASES][facts[parts.LAYER]]}
)


def _derive_facts(facts: Config) -> Config:
    layers = range(facts["num_hidden_layers"])
    kinds = [parts.SLIDING if layer % 4 else parts.FULL for layer in layers]
    return {
        "layer_types": facts["layer_types"] or kinds,
        _BASES: facts[_BASES] or [facts["rope_theta"] for _ in layers],
    }


def _encode_rotating(facts: Facts) -> object:
    return ABSENT if all(facts[_BASES]) else [bool(base) for base in facts[_BASES]]


def _decode_rotating(flags: list[bool], facts: Facts) -> Config:
    return {_BASES: [facts["rope_theta"] if flag else 0 for flag in flags]}


_DEFAULTS = {
    "hidden_act": "silu",
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "layer_rope_theta": None,
    "sliding_window": 128,
    "layer_types": None,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "logits_scaling": 1.0,
}
_HF_ROWS = hf.DECODER | {"model.layers.{layer}.self_attn.sinks{|}": "sinks"}
_GGUF_KEYS: Keys = {
    **granite.GGUF_KEYS,
    "attention.sliding_window": gguf.WINDOW,
    "attention.sliding_window_pattern": gguf.SLIDING_LAYERS,
    # llama.cpp has one base for all layers that rotate.
    "rope.freq_base": ConfigKey(
        "rope_theta", float, 10000.0, encode=lambda f: max(f[_BASES]) or f["rope_theta"]
    ),
    "attention.rope_pattern": ConfigKey(
        _BASES, list, encode=_encode_rotating, decode=_decode_rotating
    ),
}

GRANITE_SWA = Family(
    name="granite_swa",
    architecture="GraniteSWAForCausalLM",
    releases=("Granite SWA",),
    tower=parts.decoder(parts.ATTN_NORM, _ATTENTION, parts.MLP_NORM, parts.mlp()),
    defaults={
        **_DEFAULTS,
        "vocab_size": 100352,
        "hidden_size": 2560,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 20,
        "num_key_value_heads": 4,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-05,
        "tie_word_embeddings": True,
    },
    biases={"q k v o": "attention_bias", "gate up down": "mlp_bias"},
    derive=_derive_facts,
    hf=Spelling(engine="models/granite_swa", rows=_HF_ROWS),
    gguf=Spelling(
        engine="src/models/granite-swa.cpp",
        rows=gguf.DECODER | gguf.INTERLEAVED_QK,
        keys=_GGUF_KEYS,
        assumes=gguf.A_SLIDING_LAYER,
        biases="q k v o gate up down",
    ),
)

GRANITE_MOE_SWA = Family(
    name="granitemoe_swa",
    architecture="GraniteMoeSWAForCausalLM",
    releases=("Granite MoE SWA",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        _ATTENTION,
        parts.MLP_NORM,
        parts.experts(norm_topk_prob=True),
        parts.When("shared_intermediate_size", parts.shared_expert("shared_intermediate_size")),
    ),
    defaults={
        **_DEFAULTS,
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-06,
        "tie_word_embeddings": False,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 0,
    },
    biases={"q k v o": "attention_bias"},
    derive=_derive_facts,
    hf=Spelling(
        engine="models/granitemoe_swa",
        rows=_HF_ROWS
        | {
            "model.layers.{layer}.block_sparse_moe.router": "router",
            "model.layers.{layer}.shared_mlp.input_linear": join("shared_gate shared_up"),
            "model.layers.{layer}.shared_mlp.output_linear": "shared_down",
        },
        forms={
            "fused": {
                "model.layers.{layer}.block_sparse_moe.experts.gate_up_proj{|}": stack(
                    join("expert_gate expert_up")
                ),
                "model.layers.{layer}.block_sparse_moe.experts.down_proj{|}": stack("expert_down"),
            },
        },
    ),
    gguf=Spelling(
        name="granite_swa",
        engine="src/models/granite-swa.cpp",
        rows=gguf.DECODER
        | gguf.INTERLEAVED_QK
        | gguf.EXPERTS
        | gguf.FUSED_EXPERTS
        | {"blk.{layer}.ffn_up_shexp": join("shared_gate shared_up")},
        older=(
            {
                "blk.{layer}.ffn_gate_exps": stack("expert_gate"),
                "blk.{layer}.ffn_up_exps": stack("expert_up"),
            },
        ),
        keys={
            **_GGUF_KEYS,
            **gguf.EXPERT_COUNTS,
            "expert_shared_feed_forward_length": int_key("shared_intermediate_size", 0),
        },
        assumes=gguf.A_SLIDING_LAYER,
        biases="q k v o",
    ),
)

FAMILIES = [GRANITE_SWA, GRANITE_MOE_SWA]
