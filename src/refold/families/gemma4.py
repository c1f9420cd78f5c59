"""Gemma 4: heads by kind of layer, shared keys, per-layer embeddings, experts beside the MLP."""

from collections.abc import Collection
from dataclasses import replace

from refold.spellings import (
    ABSENT,
    Config,
    ConfigKey,
    Facts,
    Family,
    Formula,
    Keys,
    Spelling,
    computed,
    float_key,
    gguf,
    hf,
    int_key,
    join,
    layer_keys,
    megatron,
    mlx,
    parts,
    per_layer,
    rope_type,
    stack,
    unused,
    with_rope_by_layer_type,
    written,
    wrong_if,
)


def _size_in_layer(key: str, layer: int | None = None) -> Formula:
    def size(facts: Config) -> int:
        number = facts[parts.LAYER] if layer is None else layer % facts["num_hidden_layers"]
        return int(facts["per_layer_config"][number][key])

    return size


SIZES_IN_LAYER = {k: _size_in_layer(k) for k in ("head_dim", "num_key_value_heads")}
_ATTENTION = parts.When(
    lambda facts: facts["attention_k_eq_v"] and parts.of_kind(parts.FULL)(facts),
    parts.sharing_attention(values=False),
    parts.sharing_attention(),
)


def _mlp_size(facts: Config) -> int:
    return int(
        facts["intermediate_size"]
        * (2 if facts["use_double_wide_mlp"] and parts.reuses_keys(facts) else 1)
    )


_EXPERTS = (
    (parts.norm("dense_out_norm"), parts.norm("experts_norm"), parts.experts(norm_topk_prob=True)),
    parts.Part(
        parts.roles(router_scale="hidden", expert_scales="expert"),
        {"hidden": "hidden_size", "expert": "num_local_experts"},
    ),
    parts.norm("experts_out_norm"),
)
_TOWER = parts.decoder(
    (
        parts.ATTN_NORM,
        parts.Varying(_ATTENTION, SIZES_IN_LAYER),
    ),
    (
        parts.ATTN_OUT_NORM,
        parts.MLP_NORM,
        parts.mlp(_mlp_size),
        parts.When("enable_moe_block", _EXPERTS),
        parts.MLP_OUT_NORM,
    ),
    (
        parts.When("hidden_size_per_layer_input", parts.PER_LAYER_INPUT),
        parts.Part(parts.roles(layer_scale="one"), {"one": 1}),
    ),
    embedding=(
        parts.SCALED_EMBEDDING,
        parts.When("hidden_size_per_layer_input", parts.PER_LAYER_EMBEDDING),
    ),
)


def list_layer_sizes(facts: Config, own_groups: bool) -> Config:
    """Return the sizes of each layer, where a release gives only those of full attention."""
    kinds = [*parts.full_every(6, facts)[:-1], parts.FULL]
    groups = facts["num_global_key_value_heads"] or facts["num_key_value_heads"]
    full = {"head_dim": facts["global_head_dim"], "num_key_value_heads": groups}
    full |= {} if own_groups else {"num_key_value_heads": facts["num_key_value_heads"]}
    stated = facts["per_layer_config"]
    if stated is None:
        stated = {layer: full for layer, kind in enumerate(kinds) if kind == parts.FULL}
    own = {int(layer): sizes for layer, sizes in stated.items()}
    usual = {key: facts[key] for key in full}
    sizes = {layer: usual | own.get(layer, {}) for layer in range(len(kinds))}
    return {
        "layer_types": kinds,
        "per_layer_config": sizes,
        "hidden_act": facts["hidden_activation"],
    }


def _derive_facts(facts: Config) -> Config:
    doubled = facts["use_double_wide_mlp"] and facts["num_kv_shared_layers"]
    return list_layer_sizes(facts, facts["attention_k_eq_v"]) | {
        "use_double_wide_mlp": bool(doubled)
    }


def _facts_in_tensors(names: Collection[str]) -> Facts:
    keys = (name for name in names if name.endswith(".attn_k.weight"))
    return {
        "attention_k_eq_v": any(name.replace("attn_k", "attn_v") not in names for name in keys),
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in names,
    }


def _decode_kv_heads(sizes: list[int], _: Facts) -> Config:
    """Return the KV head counts of sliding and full layers. The last layer is always full."""
    return {
        "num_key_value_heads": next((n for n in sizes if n != sizes[-1]), sizes[-1]),
        "num_global_key_value_heads": sizes[-1],
    }


def _expert_key(fact: str) -> ConfigKey:
    return replace(
        int_key(fact), encode=lambda facts: facts[fact] if facts["enable_moe_block"] else ABSENT
    )


_FULL_HEAD_SIZE = _size_in_layer("head_dim", -1)
_FULL_KV_HEADS = _size_in_layer("num_key_value_heads", -1)
_FULL_SIZE = computed(_FULL_HEAD_SIZE)

_HF_ROWS = (
    hf.DECODER
    | per_layer.HF_ROWS
    | hf.OUTPUT_NORMS
    | {
        "model.layers.{layer}.post_feedforward_layernorm_1": "dense_out_norm",
        "model.layers.{layer}.pre_feedforward_layernorm_2": "experts_norm",
        "model.layers.{layer}.post_feedforward_layernorm_2": "experts_out_norm",
        "model.layers.{layer}.router.proj": "router",
        "model.layers.{layer}.router.scale{|}": "router_scale",
        "model.layers.{layer}.router.per_expert_scale{|}": "expert_scales",
        "model.layers.{layer}.layer_scalar{|}": "layer_scale",
    }
)
GGUF_ATTENTION_KEYS: Keys = {
    "attention.head_count_kv": gguf.by_layer(
        _size_in_layer("num_key_value_heads"), _decode_kv_heads
    ),
    "attention.key_length": replace(_FULL_SIZE, fact="global_head_dim", required=True),
    "attention.value_length": _FULL_SIZE,
    "rope.dimension_count": _FULL_SIZE,
    "attention.key_length_swa": int_key("head_dim", required=True),
    "attention.value_length_swa": computed(lambda facts: facts["head_dim"]),
    "rope.dimension_count_swa": computed(lambda facts: facts["head_dim"]),
    "rope.freq_base_swa": float_key("rope_local_base_freq", 10000.0),
    "attention.sliding_window": int_key("sliding_window", required=True),
    "attention.sliding_window_pattern": gguf.SLIDING_LAYERS,
}


def _rotated_share(key: str) -> Keys:
    def decode(share: float, _: Facts) -> Config:
        return {"rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": share}}

    def encode(facts: Facts) -> float:
        return float((facts["rope_scaling"] or {}).get("partial_rotary_factor", 1))

    return {key: ConfigKey("rope_scaling", float, encode=encode, decode=decode)}


_FULL_HEAD_KEY = ConfigKey("global_head_dim", int, encode=_FULL_SIZE.encode)
_FULL_KV_KEY = ConfigKey("num_global_key_value_heads", int, encode=computed(_FULL_KV_HEADS).encode)
_MEGATRON_KEYS: Keys = {
    **dict.fromkeys((*megatron.POSITIONS, "rotary_percent", "softmax_scale")),
    **megatron.activation("fast_gelu", "gelu_pytorch_tanh"),
    **megatron.TWO_STACKS,
    "position_embedding_type": written("rope"),
    "qk_layernorm": written(True),
    "attention_k_eq_v": "attention_k_eq_v",
    "final_logit_softcapping": replace(float_key("final_logit_softcapping"), nullable=True),
}
_CAUSAL = wrong_if(
    lambda facts: facts["use_bidirectional_attention"] == "all", "is causal, and this model is not"
)
_MEGATRON_ASSUMES = {
    "hidden_activation": "gelu_pytorch_tanh",
    # The trainer takes this from the HF config.
    "use_bidirectional_attention": unused(),
    "is_causal": _CAUSAL,
}


GEMMA4 = Family(
    name="gemma4_text",
    architecture="Gemma4ForCausalLM",
    releases=("Gemma 4",),
    tower=_TOWER,
    defaults={
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-06,
        "rope_theta": 1000000.0,
        "rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "num_local_experts": None,
        "num_experts_per_tok": None,
        "moe_intermediate_size": None,
        "sliding_window": 512,
        "layer_types": None,
        "rope_local_base_freq": 10000.0,
        "rope_local_scaling": None,
        "rope_local_rotary_factor": None,
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "per_layer_config": None,
        "attention_k_eq_v": False,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "hidden_activation": "gelu_pytorch_tanh",
        "enable_moe_block": False,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": None,
    },
    biases={"q k v o": "attention_bias"},
    renamed={"num_experts": "num_local_experts", "top_k_experts": "num_experts_per_tok"},
    aliases={"expert_intermediate_size": "moe_intermediate_size"},
    derive=_derive_facts,
    layer_keys={
        "num_kv_shared_layers": layer_keys.entangling,
        "hidden_size_per_layer_input": layer_keys.entangling,
        "per_layer_config": layer_keys.by_number,
    },
    hf=Spelling(
        engine="models/gemma4",
        rows=_HF_ROWS,
        forms={
            "fused": {
                "model.layers.{layer}.experts.gate_up_proj{|}": stack(
                    join("expert_gate expert_up")
                ),
                "model.layers.{layer}.experts.down_proj{|}": stack("expert_down"),
            },
            "split": {
                "model.layers.{layer}.experts.{expert}.gate_proj": "expert_gate",
                "model.layers.{layer}.experts.{expert}.up_proj": "expert_up",
                "model.layers.{layer}.experts.{expert}.down_proj": "expert_down",
            },
        },
        respell=with_rope_by_layer_type,
        assumes=hf.NO_SPLIT_EXPERTS,
    ),
    gguf=Spelling(
        name="gemma4",
        engine="src/models/gemma4.cpp",
        claims=lambda _: True,
        rows=gguf.DECODER
        | per_layer.GGUF_ROWS
        | gguf.EXPERTS
        | gguf.FUSED_EXPERTS
        | {
            "blk.{layer}.post_ffw_norm_1": "dense_out_norm",
            "blk.{layer}.pre_ffw_norm_2": "experts_norm",
            "blk.{layer}.post_ffw_norm_2": "experts_out_norm",
            "blk.{layer}.ffn_gate_inp.scale{|}": "router_scale",
            "blk.{layer}.ffn_down_exps.scale{|}": "expert_scales",
            "blk.{layer}.layer_output_scale": "layer_scale",
        },
        older=(
            {
                "blk.{layer}.ffn_gate_exps": stack("expert_gate"),
                "blk.{layer}.ffn_up_exps": stack("expert_up"),
            },
        ),
        keys={
            "feed_forward_length": gguf.by_layer(
                _mlp_size,
                lambda sizes, _: {
                    "intermediate_size": sizes[0],
                    "use_double_wide_mlp": sizes[-1] != sizes[0],
                },
            ),
            **GGUF_ATTENTION_KEYS,
            "attention.shared_kv_layers": int_key("num_kv_shared_layers", 0),
            "embedding_length_per_layer_input": replace(
                int_key("hidden_size_per_layer_input", 0),
                encode=lambda facts: facts["hidden_size_per_layer_input"] or 0,
            ),
            "final_logit_softcapping": replace(
                float_key("final_logit_softcapping", 30.0),
                encode=lambda f: f["final_logit_softcapping"] or 0,
                decode=lambda cap, _: {"final_logit_softcapping": cap or None},
            ),
            "expert_count": _expert_key("num_local_experts"),
            "expert_used_count": _expert_key("num_experts_per_tok"),
            "expert_feed_forward_length": _expert_key("moe_intermediate_size"),
            "tensors": gguf.shown_by_tensors(_facts_in_tensors),
        },
        assumes={
            "vocab_size_per_layer_input": lambda facts: facts["vocab_size"],
            # No key says how images attend. This is how the releases have it.
            "use_bidirectional_attention": unused(
                lambda facts: None if facts["hidden_size_per_layer_input"] else "vision"
            ),
            "is_causal": _CAUSAL,
            **gguf.A_SLIDING_LAYER,
            "rope_type": wrong_if(
                lambda facts: rope_type(facts["rope_scaling"]) != "proportional",
                "needs the rope type proportional in the layers with full attention",
            ),
            **per_layer.GGUF_ASSUMES,
        },
        biases="",
        rope_scalings=("proportional",),
    ),
    mlx=Spelling(
        engine="models/gemma4_text.py",
        rows=_HF_ROWS
        | {
            "model.layers.{layer}.experts.switch_glu.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.experts.switch_glu.up_proj": stack("expert_up"),
            "model.layers.{layer}.experts.switch_glu.down_proj": stack("expert_down"),
        },
        types={"router": mlx.EIGHT_BITS},
        keys={
            "per_layer_config": None,
            "global_head_dim": written(_FULL_HEAD_SIZE),
            "num_global_key_value_heads": written(_FULL_KV_HEADS),
        },
        assumes={
            "attention_bias": False,
            # "vision" changes nothing on text, and mlx-vlm obeys it.
            "use_bidirectional_attention": lambda facts: (
                "vision" if facts["use_bidirectional_attention"] == "vision" else None
            ),
            "per_layer_config": None,
            "global_head_dim": _FULL_HEAD_SIZE,
            "num_global_key_value_heads": _FULL_KV_HEADS,
        },
        rope_scalings=(*mlx.ANY_SCALING, "proportional"),
    ),
    megatron=(
        Spelling(
            engine="Megatron-Bridge, models/gemma/modeling_gemma4.py",
            when=lambda facts: not facts["enable_moe_block"],
            rows=megatron.DECODER
            | {
                "decoder.layers.{layer}.post_self_attn_layernorm": "attn_out_norm",
                "decoder.layers.{layer}.post_mlp_layernorm": "mlp_out_norm",
                "decoder.layers.{layer}.layer_scalar{|}": "layer_scale",
                "decoder.layers.{layer}.per_layer_input_gate": "layer_input_gate",
                "decoder.layers.{layer}.per_layer_projection": "layer_input_up",
                "decoder.layers.{layer}.post_per_layer_input_norm": "layer_input_norm",
                "per_layer_embedding": "layer_embed",
                "per_layer_model_proj": "layer_embed_mix",
                "per_layer_proj_norm": "layer_embed_norm",
            },
            keys={
                **_MEGATRON_KEYS,
                **_rotated_share("full_attention_rope_partial_factor"),
                **dict.fromkeys(("post_self_attn_layernorm", "post_mlp_layernorm"), written(True)),
                "transformer_impl": written("local"),
                "rotary_base": None,
                "full_attention_rope_base": megatron.number("rope_theta"),
                "sliding_window_rope_base": megatron.number("rope_local_base_freq"),
                "global_kv_channels": _FULL_HEAD_KEY,
                "num_global_query_groups": _FULL_KV_KEY,
                "num_kv_shared_layers": int_key("num_kv_shared_layers"),
                "use_double_wide_mlp": "use_double_wide_mlp",
                "hetereogenous_dist_checkpoint": written(lambda f: f["use_double_wide_mlp"]),
                "per_layer_embed_vocab_size": int_key("vocab_size_per_layer_input"),
                "per_layer_embed_dim": int_key("hidden_size_per_layer_input"),
            },
            assumes={
                **_MEGATRON_ASSUMES,
                "enable_moe_block": False,
                "pp": wrong_if(lambda f: f.get("pp", 1) > 1, "runs this model in one stage"),
            },
        ),
        Spelling(
            engine="Megatron-Bridge, models/gemma/modeling_gemma4.py",
            rows=megatron.DECODER
            | megatron.EXPERTS
            | {
                "decoder.layers.{layer}.self_attention.linear_proj.post_layernorm": "attn_out_norm",
                "decoder.layers.{layer}.pre_shared_expert_layernorm": "mlp_norm",
                "decoder.layers.{layer}.mlp.shared_experts.linear_fc1": join("gate up"),
                "decoder.layers.{layer}.mlp.shared_experts.linear_fc2": "down",
                "decoder.layers.{layer}.mlp.post_shared_expert_layernorm": "dense_out_norm",
                "decoder.layers.{layer}.pre_mlp_layernorm": "experts_norm",
                "decoder.layers.{layer}.mlp.router.scale{|}": "router_scale",
                "decoder.layers.{layer}.mlp.router.per_expert_scale{|}": "expert_scales",
                "decoder.layers.{layer}.mlp.post_moe_layernorm": "experts_out_norm",
                "decoder.layers.{layer}.post_ffn_layernorm": "mlp_out_norm",
                "decoder.layers.{layer}.layer_scalar{|}": "layer_scale",
            },
            keys={
                **_MEGATRON_KEYS,
                **megatron.TWO_BASES,
                **megatron.LAYER_CYCLE,
                **_rotated_share("global_rotary_percent"),
                "softmax_scale": written(1.0),
                "global_head_dim": _FULL_HEAD_KEY,
                "num_global_key_value_heads": _FULL_KV_KEY,
                "moe_shared_expert_intermediate_size": int_key("intermediate_size"),
                "moe_router_pre_softmax": written(True),  # its router normalises again
            },
            assumes={
                **_MEGATRON_ASSUMES,
                "enable_moe_block": True,
                "hidden_size_per_layer_input": 0,
                "num_kv_shared_layers": 0,
            },
        ),
    ),
)

FAMILIES = [GEMMA4]
