"""Beam: gated attention, four norms, and residuals that are scaled by their depth.

Its full layers have no rotary positions. Their queries grow with a power of the position instead.
"""

from refold.spellings import (
    Config,
    Family,
    Spelling,
    computed,
    float_key,
    gguf,
    hf,
    parts,
    with_rope_by_layer_type,
    zero_is,
)

_ATTENTION = (
    parts.attention(
        qk_norm="shared", gate=True, positions=parts.rotary_where(parts.of_kind(parts.SLIDING))
    ),
    parts.Part(parts.roles(q_gate_offset="heads*"), {"heads": "num_attention_heads"}),
    parts.Part(code={"query_growth": "power of position", "residual_scale": "by depth"}),
)


def _derive_facts(facts: Config) -> Config:
    kinds = facts["layer_types"] or [*parts.full_every(6, facts)[:-1], parts.FULL]
    return {"layer_types": kinds, **parts.mlp_kinds(facts, 3)}


def _nest_rope(config: Config, facts: Config) -> Config:
    """Return the config with rope parameters by layer type, of which the full layers have none."""
    if facts["rope_local_base_freq"]:
        return with_rope_by_layer_type(config, facts)
    nested = with_rope_by_layer_type(config, facts | {"rope_local_scaling": facts["rope_scaling"]})
    return nested | {"rope_parameters": nested["rope_parameters"] | {parts.FULL: None}}


BEAM = Family(
    name="beam",
    architecture="BeamForCausalLM",
    releases=("Beam",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        _ATTENTION,
        parts.ATTN_OUT_NORM,
        parts.MLP_NORM,
        parts.dense_where_listed(parts.SIGMOID_EXPERTS),
        parts.MLP_OUT_NORM,
    ),
    defaults={
        "vocab_size": 151936,
        "hidden_size": 5120,
        "intermediate_size": 20480,
        "num_hidden_layers": 52,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "rope_local_base_freq": None,  # a config has it only if its full layers rotate too
        "tie_word_embeddings": False,
        "sliding_window": 512,
        "layer_types": None,
        "mlp_layer_types": None,
        "moe_intermediate_size": 2560,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "final_logit_softcapping": 30.0,
    },
    biases={"q k v o": "attention_bias"},
    renamed={"num_experts": "num_local_experts"},
    derive=_derive_facts,
    hf=Spelling(
        engine="models/beam",
        rows=hf.DECODER
        | hf.OUTPUT_NORMS
        | hf.ROUTER
        | {
            "model.layers.{layer}.self_attn.gate_proj": "q_gate",
            "model.layers.{layer}.self_attn.gate_bias{|}": "q_gate_offset",
        },
        forms=hf.EXPERT_FORMS,
        respell=_nest_rope,
    ),
    gguf=Spelling(
        engine="src/models/beam.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        | {"blk.{layer}.attn_gate": "q_gate", "blk.{layer}.attn_gate.bias{|}": "q_gate_offset"},
        keys={
            **gguf.SIGMOID_ROUTING,
            **gguf.LISTED_DENSE,
            "attention.sliding_window": gguf.WINDOW,
            "attention.sliding_window_pattern": gguf.SLIDING_LAYERS,
            "attention.temperature_scale": computed(0.1, float),
            "attention.temperature_length": computed(2048),
            "rope.freq_base_swa": computed(lambda facts: facts["rope_theta"], float),
            "final_logit_softcapping": zero_is(None, float_key("final_logit_softcapping")),
        },
        assumes={**gguf.A_SLIDING_LAYER, **gguf.SOME_GROUPS},
    ),
)

FAMILIES = [BEAM]
