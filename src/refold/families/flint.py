"""Flint: attention sinks, sigmoid routing, and rotary positions only in the sliding layers."""

from refold.spellings import (
    Config,
    ConfigKey,
    Facts,
    Family,
    Spelling,
    bool_key,
    computed,
    gguf,
    hf,
    int_key,
    layer_keys,
    parts,
    written,
)

_ATTENTION = parts.attention(
    qk_norm="shared", sinks=True, positions=parts.rotary_where(parts.of_kind(parts.SLIDING))
)
# A checkpoint may hold a selection bias, which counts only with `router_expert_bias`.
_IDLE_BIAS = parts.Part(
    parts.roles(parts.Trait.OPTIONAL | parts.Trait.AUXILIARY, idle_bias=parts.EXPERT_AXIS),
    {parts.EXPERT_AXIS: "num_local_experts"},
)
_MIXTURE = (
    parts.experts(scoring_func="sigmoid"),
    _IDLE_BIAS,
    parts.shared_expert("shared_expert_intermediate_size"),
)


def _derive_facts(facts: Config) -> Config:
    depth, dense = facts["num_hidden_layers"], facts["mlp_only_layers"]
    full = {0, depth - 1, *range(1, depth, 4)}
    kinds = [parts.FULL if layer in full else parts.SLIDING for layer in range(depth)]
    return {
        "layer_types": facts["layer_types"] or kinds,
        "mlp_only_layers": [0, 1] if dense is None else dense,
    }


def _flag_sliding_layers(facts: Facts) -> list[bool]:
    return [kind == parts.SLIDING for kind in facts["layer_types"]]


def _list_full_layers(facts: Facts) -> list[int]:
    return [layer for layer, kind in enumerate(facts["layer_types"]) if kind == parts.FULL]


FLINT = Family(
    name="flint",
    architecture="FlintForCausalLM",
    releases=("Flint",),
    tower=parts.decoder(parts.ATTN_NORM, _ATTENTION, parts.MLP_NORM, parts.dense_between(_MIXTURE)),
    defaults={
        "vocab_size": 150144,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 49,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "hidden_act": "silu",
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "sliding_window": 513,
        "layer_types": None,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 1024,
        "num_local_experts": 256,
        "num_experts_per_tok": 6,
        "norm_topk_prob": True,
        "router_expert_bias": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    biases={"q k v o": "attention_bias"},
    renamed={"num_experts": "num_local_experts"},
    derive=_derive_facts,
    layer_keys={
        "mlp_only_layers": layer_keys.numbers,
        "no_rope_layer_indices": layer_keys.numbers,
        "decoder_sparse_step": layer_keys.period,
    },
    hf=Spelling(
        engine="models/flint",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.self_attn.softmax_offset{|}": "sinks",
            "model.layers.{layer}.mlp.gate": "router",
            "model.layers.{layer}.mlp.gate.expert_bias{|}": "idle_bias",
            "model.layers.{layer}.mlp.shared_expert.gate_proj": "shared_gate",
            "model.layers.{layer}.mlp.shared_expert.up_proj": "shared_up",
            "model.layers.{layer}.mlp.shared_expert.down_proj": "shared_down",
        },
        forms=hf.EXPERT_FORMS,
        older=({"model.layers.{layer}.self_attn.sinks{|}": "sinks"},),
        state_dict="older",
        keys={"no_rope_layer_indices": written(_list_full_layers)},  # for llama.cpp's converter
    ),
    gguf=Spelling(
        engine="src/models/flint.cpp",
        rows=gguf.DECODER | gguf.EXPERTS,
        keys={
            **gguf.EXPERT_SIZES,
            "expert_gating_func": computed(gguf.SIGMOID),
            "expert_weights_norm": bool_key("norm_topk_prob"),
            "expert_weights_scale": computed(1.0, float),
            "expert_shared_count": written(
                lambda f: f["shared_expert_intermediate_size"] // f["moe_intermediate_size"]
            ),
            "expert_shared_feed_forward_length": int_key(
                "shared_expert_intermediate_size", required=True
            ),
            "leading_dense_block_count": ConfigKey(
                "mlp_only_layers",
                int,
                encode=lambda facts: len(facts["mlp_only_layers"]),
                decode=lambda count, _: {"mlp_only_layers": list(range(count))},
            ),
            "attention.sliding_window": gguf.WINDOW,
            "attention.sliding_window_pattern": gguf.SLIDING_LAYERS,
            "attention.rope_pattern": computed(_flag_sliding_layers, list),
            "tokenizer.ggml.pre": gguf.pre_tokenizer("flint"),
        },
        assumes=gguf.A_SLIDING_LAYER,
        head="stored",
    ),
)

FAMILIES = [FLINT]
