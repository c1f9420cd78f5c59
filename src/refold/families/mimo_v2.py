"""MiMo-V2-Flash: values smaller than keys, and sliding layers with sinks and twice the heads."""

from dataclasses import replace

from refold.spellings import (
    Config,
    ConfigKey,
    Facts,
    Family,
    Keys,
    Spelling,
    float_key,
    gguf,
    hf,
    int_key,
    join,
    latent,
    megatron,
    mlx,
    parts,
    rope_type,
    with_rope_by_layer_type,
    written,
    wrong_if,
    zero_is,
)

_SLIDING = parts.Varying(
    parts.attention(sinks=True, value_size="v_head_dim"),
    {
        "num_key_value_heads": lambda facts: 2 * facts["num_key_value_heads"],
        "rope_theta": "rope_local_base_freq",
    },
)


def _derive_facts(facts: Config) -> Config:
    """Read the release's own keys. It counts the window without the token itself."""
    usual = [i and (i + 1) % 6 for i in range(facts["num_hidden_layers"])]
    kinds = [
        parts.SLIDING if flag else parts.FULL for flag in facts.get("hybrid_layer_pattern") or usual
    ]
    sparse = ["sparse" if flag else "dense" for flag in facts.get("moe_layer_freq") or ()]
    size = facts.get("sliding_window_size")
    return {
        "layer_types": facts["layer_types"] or kinds,
        "sliding_window": size + 1 if size else facts["sliding_window"],
        **parts.mlp_kinds(facts | {"mlp_layer_types": facts["mlp_layer_types"] or sparse}, 1),
        **{key: facts[key] or 1.0 for key in ("attention_value_scale", "routed_scaling_factor")},
    }


def _flag_sliding_layers(facts: Facts) -> list[int]:
    return [int(kind == parts.SLIDING) for kind in facts["layer_types"]] + [1] * facts[
        "num_nextn_predict_layers"
    ]


def _decode_layer_types(flags: list[int], facts: Facts) -> Config:
    kinds = [parts.SLIDING if flag else parts.FULL for flag in flags]
    return {"layer_types": kinds, "num_key_value_heads": facts["_groups"][0] // (1 + flags[0])}


def _respell_config(config: Config, facts: Config) -> Config:
    """Spell rope for each kind of layer, for transformers, beside the flat keys that vLLM reads."""
    flat = {key: facts[key] for key in ("rope_theta", "partial_rotary_factor")}
    return with_rope_by_layer_type(config, facts) | flat


# transformers does without these. The release's own code, vLLM and mlx-lm read them.
_RELEASE_KEYS: Keys = {
    **latent.SIGMOID_ROUTER_KEYS,
    "hybrid_layer_pattern": written(
        lambda facts: [int(kind == parts.SLIDING) for kind in facts["layer_types"]]
    ),
    "moe_layer_freq": written(parts.flag_sparse_layers),
    "add_swa_attention_sink_bias": written(True),
    "add_full_attention_sink_bias": written(False),
    "n_shared_experts": written(None),
    "layernorm_epsilon": written(lambda facts: facts["rms_norm_eps"]),
    "swa_rope_theta": written(lambda facts: facts["rope_local_base_freq"]),
    "swa_num_attention_heads": written(lambda facts: facts["num_attention_heads"]),
    "swa_num_key_value_heads": written(lambda facts: 2 * facts["num_key_value_heads"]),
    "swa_head_dim": written(lambda facts: facts["head_dim"]),
    "swa_v_head_dim": written(lambda facts: facts["v_head_dim"]),
}

_GGUF_SPLIT_QKV = {"blk.{layer}.attn_q": "q", "blk.{layer}.attn_k": "k", "blk.{layer}.attn_v": "v"}

MIMO_V2_FLASH = Family(
    name="mimo_v2_flash",
    architecture="MiMoV2FlashForCausalLM",
    releases=("MiMo-V2-Flash",),
    tower=parts.decoder(
        (
            parts.ATTN_NORM,
            parts.When(
                parts.of_kind(parts.SLIDING), _SLIDING, parts.attention(value_size="v_head_dim")
            ),
        ),
        (parts.MLP_NORM, parts.dense_where_listed(parts.SIGMOID_EXPERTS)),
        mtp=(
            "num_nextn_predict_layers",
            (parts.ATTN_NORM, _SLIDING, parts.MLP_NORM, parts.mlp()),
        ),
    ),
    defaults={
        "vocab_size": 152576,
        "hidden_size": 4096,
        "intermediate_size": 16384,
        "num_hidden_layers": 48,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 5000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 4,
        "head_dim": 192,
        "v_head_dim": 128,
        "moe_intermediate_size": 2048,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "rope_local_base_freq": 10000.0,
        "rope_local_scaling": None,
        "rope_local_rotary_factor": None,
        "partial_rotary_factor": 0.334,
        "attention_value_scale": 0.707,
        "sliding_window": 129,
        "layer_types": None,
        "mlp_layer_types": None,
        "num_nextn_predict_layers": 3,
    },
    biases={"q k v": "attention_bias"},
    renamed={"n_routed_experts": "num_local_experts"},
    aliases={"layernorm_epsilon": "rms_norm_eps", "swa_rope_theta": "rope_local_base_freq"},
    derive=_derive_facts,
    hf=Spelling(
        engine="models/mimo_v2_flash",
        rows=hf.DECODER
        | hf.ROUTER
        | hf.MTP
        | {
            "model.layers.{layer}.self_attn.attention_sink_bias{|}": "sinks",
            "model.mtp.layers.{mtp}.enorm": "next_embed_norm",
            "model.mtp.layers.{mtp}.hnorm": "next_hidden_norm",
            "model.mtp.layers.{mtp}.eh_proj": "next_join",
            "model.mtp.layers.{mtp}.pre_mlp_layernorm": "mlp_norm",
            "model.mtp.layers.{mtp}.final_layernorm": "next_final_norm",
            "model.layers.{layer}.post_attention_layernorm": "mlp_norm",
        },
        forms=hf.EXPERT_FORMS,
        older=({"model.layers.{layer}.self_attn.sinks{|}": "sinks"},),
        state_dict="older",
        mtp_prefix="model.mtp.layers.{mtp}.",
        respell=_respell_config,
        # vLLM, models/mimo_v2.py, reads these.
        keys={
            **_RELEASE_KEYS,
            "sliding_window_size": written(lambda facts: facts["sliding_window"] - 1),
        },
    ),
    gguf=Spelling(
        name="mimo2",
        engine="src/models/mimo2.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        | gguf.MTP
        # llama.cpp drafts only with MTP layers whose q, k and v are fused.
        | {**_GGUF_SPLIT_QKV, "blk.{mtp_layer}.attn_qkv": join("q k v")}
        | {"blk.{layer}.layer_output_norm": "next_final_norm"},
        older=(_GGUF_SPLIT_QKV, gguf.FUSED_QKV),
        keys={
            **gguf.EXPERT_SIZES,
            "expert_group_count": gguf.SIGMOID_ROUTING["expert_group_count"],
            "expert_group_used_count": gguf.SIGMOID_ROUTING["expert_group_used_count"],
            "expert_gating_func": written(2),
            "attention.head_count_kv": gguf.by_block(
                lambda facts: [
                    facts["num_key_value_heads"] * (1 + flag)
                    for flag in _flag_sliding_layers(facts)
                ],
                lambda sizes, _: {"_groups": sizes},
            ),
            "attention.value_length": int_key("v_head_dim", required=True),
            "attention.value_scale": zero_is(1.0, float_key("attention_value_scale")),
            "attention.sliding_window": int_key("sliding_window", required=True),
            "attention.sliding_window_pattern": gguf.by_block(
                _flag_sliding_layers, _decode_layer_types
            ),
            "rope.freq_base_swa": float_key("rope_local_base_freq", 10000.0),
            "tensors": gguf.shown_by_tensors(gguf.list_dense_layers),
        },
        assumes={
            "routed_scaling_factor": 1.0,
            "norm_topk_prob": True,
            **gguf.SOME_GROUPS,
            "rope_type": wrong_if(
                lambda f: rope_type(f["rope_scaling"]) != "default", "has no rope scaling by layer"
            ),
        },
        head="stored",
        biases="",
    ),
    mlx=Spelling(
        engine="models/mimo_v2_flash.py",
        rows=hf.DECODER
        | mlx.EXPERTS
        | hf.ROUTER
        | {"model.layers.{layer}.self_attn.attention_sink_bias{|}": "sinks"},
        types={"router": mlx.FLOAT},
        keys={**_RELEASE_KEYS, "sliding_window_size": "sliding_window"},
        assumes={
            "attention_bias": False,
            "rope_local_scaling": None,
            "rope_local_rotary_factor": None,
            **mlx.BOTH_KINDS_OF_LAYER,
        },
        head="stored",
    ),
    megatron=Spelling(
        engine="Megatron-Bridge, models/mimo_v2_flash/modeling_mimo_v2_flash.py",
        rows=megatron.DECODER | megatron.EXPERTS | megatron.MTP,
        keys={
            **megatron.TWO_BASES,
            "softmax_type": None,
            "window_size": ConfigKey(
                "sliding_window_size",
                int,
                encode=lambda facts: facts["sliding_window"],
                decode=lambda size, _: {"sliding_window": size, "sliding_window_size": size - 1},
            ),
            "hybrid_attention_pattern": ConfigKey(
                "layer_types",
                encode=lambda facts: [int(kind == parts.SLIDING) for kind in facts["layer_types"]],
                decode=lambda flags, _: {
                    "layer_types": [parts.SLIDING if flag else parts.FULL for flag in flags]
                },
            ),
            "full_attn_num_query_groups": int_key("num_key_value_heads"),
            "swa_num_query_groups": written(lambda facts: 2 * facts["num_key_value_heads"]),
            "v_head_dim": int_key("v_head_dim"),
            "attention_value_scale": replace(float_key("attention_value_scale"), nullable=True),
        },
        assumes={
            "rope_type": wrong_if(
                lambda f: rope_type(f["rope_scaling"]) != "default", "has no rope scaling by layer"
            ),
            "tp": wrong_if(
                lambda facts: facts.get("tp", 1) > facts["num_key_value_heads"],
                "gives each rank a key/value head of this model",
            ),
        },
    ),
)

FAMILIES = [MIMO_V2_FLASH]
