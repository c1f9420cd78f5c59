"""Step 3.5, the language model of Step 3.7: gated heads, whose number depends on the window."""

from typing import Any

from refold.families import step3_vision
from refold.spellings import (
    LOCAL_ROPE,
    Config,
    ConfigKey,
    Facts,
    Family,
    Formula,
    Multimodal,
    Spelling,
    computed,
    float_key,
    gguf,
    hf,
    int_key,
    layer_keys,
    lookup,
    mlx,
    parts,
    rope_type,
    stack,
    with_rope_by_layer_type,
    written,
    wrong_if,
)


def _for_each_block(stored: Any, facts: Facts) -> list[Any]:
    blocks = facts["num_hidden_layers"] + facts["num_nextn_predict_layers"]
    return stored if isinstance(stored, list) else [stored] * blocks


def _limits_key(fact: str) -> ConfigKey:
    return ConfigKey(
        fact,
        encode=lambda f: f[fact] + [0.0] * f["num_nextn_predict_layers"],
        decode=lambda stored, f: {fact: _for_each_block(stored, f)[: f["num_hidden_layers"]]},
    )


def _flag_sliding_layers(facts: Facts) -> list[bool]:
    """Flag the layers that have a window, and then the MTP layers."""
    return [kind == parts.SLIDING for kind in (*facts["layer_types"], *facts["mtp_layer_types"])]


def _list_heads(facts: Facts) -> list[int]:
    return [
        facts["num_sliding_attention_heads" if flag else "num_attention_heads"]
        for flag in _flag_sliding_layers(facts)
    ]


_BLOCK = (
    parts.ATTN_NORM,
    parts.Varying(
        (parts.attention(qk_norm="shared"), parts.head_gate("sigmoid")),
        {"num_attention_heads": lambda f: _list_heads(f)[f[parts.LAYER]]},
    ),
    parts.MLP_NORM,
)
_TOWER = parts.decoder(
    (
        _BLOCK,
        parts.LOCAL_ROTARY,
        parts.dense_where_listed((parts.SIGMOID_EXPERTS, parts.shared_expert("share_expert_dim"))),
    ),
    parts.Part(restated=("num_sliding_attention_heads", "mtp_layer_types")),
    norms=parts.rms_norms(offset=1.0),
    mtp=("num_nextn_predict_layers", (_BLOCK, parts.mlp())),
)
_LIMITS = {"swiglu_clamp_exp": "swiglu_limits", "swiglu_clamp_shexp": "swiglu_limits_shared"}


def _derive_rope(facts: Config, kinds: list[str]) -> Config:
    """Return the rope of each kind of layer, from the first such layer in a release's lists."""
    stated = {
        "rope_theta": facts["rope_theta"] or 1e4,
        "partial_rotary_factor": facts["partial_rotary_factor"] or 1.0,
    }
    local = {LOCAL_ROPE[key]: facts[LOCAL_ROPE[key]] for key in stated}
    lists = {
        "rope_theta": facts["rope_theta"],
        "partial_rotary_factor": facts.get("partial_rotary_factors"),
    }
    for key, each in lists.items():
        if isinstance(each, list):
            first = dict(reversed([*zip(kinds, each, strict=False)]))
            stated[key], local[LOCAL_ROPE[key]] = (
                first.get(parts.FULL, each[0]),
                first.get(parts.SLIDING),
            )
    return stated | parts.local_rope(stated | local)


def _list_mlp_kinds(facts: Config) -> list[str]:
    layers, numbers = range(facts["num_hidden_layers"]), facts.get("moe_layers_enum")
    if isinstance(numbers, str):
        numbers = [int(number) for number in numbers.split(",") if number.strip()]
    usual = facts.get("moe_layer_freq") or [layer >= 3 for layer in layers]
    flags = usual if numbers is None else [layer in numbers for layer in layers]
    return facts["mlp_layer_types"] or ["sparse" if flag else "dense" for flag in flags]


def _derive_facts(facts: Config) -> Config:
    """Fill in the lists by layer. A release's go on through the MTP layers."""
    layers, more = facts["num_hidden_layers"], facts["num_nextn_predict_layers"] or 0
    kinds = facts["layer_types"] or [parts.FULL] * layers
    other_heads = (
        lookup(facts, "attention_other_setting.num_attention_heads") or facts["num_attention_heads"]
    )
    limits = {key: (facts[key] or [0] * layers)[:layers] for key in _LIMITS.values()}
    return {
        **_derive_rope(facts, kinds),
        **{key: [float(limit or 0) for limit in each] for key, each in limits.items()},
        "layer_types": kinds[:layers],
        "mtp_layer_types": (kinds[layers:] or facts["mtp_layer_types"] or [parts.FULL] * more)[
            :more
        ],
        "mlp_layer_types": _list_mlp_kinds(facts)[:layers],
        "num_sliding_attention_heads": facts["num_sliding_attention_heads"] or other_heads,
        "query_pre_attn_scalar": facts["query_pre_attn_scalar"] or facts["head_dim"],
        "hidden_act": "silu",
    }


def _decode_layer_types(flags: list[bool], facts: Facts) -> Config:
    kinds = [parts.SLIDING if flag else parts.FULL for flag in flags]
    heads = dict(zip(kinds, facts["_heads"], strict=True))
    if [heads[kind] for kind in kinds] != facts["_heads"]:
        raise ValueError("layers of one kind differ in their heads")
    return {
        "layer_types": kinds[: facts["num_hidden_layers"]],
        "mtp_layer_types": kinds[facts["num_hidden_layers"] :],
        "num_attention_heads": heads.get(parts.FULL, facts["num_attention_heads"]),
        "num_sliding_attention_heads": heads.get(parts.SLIDING),
    }


def _rope_by_layer(key: str) -> Formula:
    """Return the formula that lists a rotary fact for each layer, as the release does."""
    return lambda f: [
        f[LOCAL_ROPE[key] if kind == parts.SLIDING else key] for kind in f["layer_types"]
    ]


STEP3P5 = Family(
    name="step3p5",
    architecture="Step3p5ForCausalLM",
    releases=("Step 3.5", "Step 3.7"),
    tower=_TOWER,
    defaults={
        "vocab_size": 128815,
        "hidden_size": 4096,
        "intermediate_size": 11264,
        "num_hidden_layers": 45,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-05,
        "rope_theta": None,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "share_expert_dim": 1280,
        "moe_intermediate_size": 1280,
        "num_local_experts": 288,
        "num_experts_per_tok": 8,
        "partial_rotary_factor": None,
        "rope_local_base_freq": None,
        "rope_local_scaling": None,
        "rope_local_rotary_factor": None,
        "swiglu_limits": None,
        "swiglu_limits_shared": None,
        "num_sliding_attention_heads": None,
        "query_pre_attn_scalar": None,
        "sliding_window": None,
        "layer_types": None,
        "mlp_layer_types": None,
        "mtp_layer_types": None,
        "routed_scaling_factor": 1.0,
        "num_nextn_predict_layers": 0,
    },
    biases={
        "q k v o": "attention_bias",
        "gate up down": "mlp_bias",
        "shared_gate shared_up shared_down": "mlp_bias",
    },
    renamed={
        "n_routed_experts": "num_local_experts",
        "moe_router_scaling_factor": "routed_scaling_factor",
    },
    aliases={
        "num_attention_groups": "num_key_value_heads",
        "share_expert_dims": "share_expert_dim",
        "moe_num_experts": "num_local_experts",
        "moe_top_k": "num_experts_per_tok",
    },
    derive=_derive_facts,
    layer_keys={"partial_rotary_factors": layer_keys.entangling},
    hf=Spelling(
        engine="models/step3p7",
        rows=hf.DECODER
        | hf.MTP
        | {
            "model.layers.{layer}.self_attn.g_proj": "head_gate",
            "model.layers.{layer}.transformer.shared_head.norm": "next_final_norm",
            "model.layers.{layer}.transformer.shared_head.output": "next_head",
        },
        forms={
            "fused": {
                "model.layers.{layer}.moe.gate_proj": stack("expert_gate"),
                "model.layers.{layer}.moe.up_proj": stack("expert_up"),
                "model.layers.{layer}.moe.down_proj": stack("expert_down"),
                "model.layers.{layer}.moe.gate": "router",
                "model.layers.{layer}.moe.router_bias{|}": "selection_bias",
                "model.layers.{layer}.share_expert.gate_proj": "shared_gate",
                "model.layers.{layer}.share_expert.up_proj": "shared_up",
                "model.layers.{layer}.share_expert.down_proj": "shared_down",
            },
        },
        older=(hf.SHARED_EXPERTS | hf.ROUTER | hf.FUSED_EXPERTS,),
        state_dict="older",
        respell=with_rope_by_layer_type,
        assumes=hf.ONLY_WRAPPED,
    ),
    gguf=Spelling(
        name="step35",
        engine="src/models/step35.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | gguf.MTP | {"blk.{layer}.attn_gate": "head_gate"},
        keys={
            **gguf.PLAIN_SIGMOID_ROUTING,
            "swiglu_clamp_exp": _limits_key("swiglu_limits"),
            "swiglu_clamp_shexp": _limits_key("swiglu_limits_shared"),
            "expert_shared_feed_forward_length": int_key("share_expert_dim", required=True),
            "leading_dense_block_count": written(
                lambda f: [*f["mlp_layer_types"], "sparse"].index("sparse")
            ),
            "moe_every_n_layers": written(1),
            "attention.head_count": ConfigKey(
                required=True,
                encode=_list_heads,
                decode=lambda stored, f: {
                    "_heads": _for_each_block(stored, f),
                    "num_attention_heads": _for_each_block(stored, f)[0],
                },
            ),
            "attention.sliding_window": int_key("sliding_window", required=True),
            "attention.sliding_window_pattern": ConfigKey(
                kind=list, required=True, encode=_flag_sliding_layers, decode=_decode_layer_types
            ),
            "rope.dimension_count": computed(lambda facts: facts["head_dim"]),
            "rope.freq_base_swa": float_key("rope_local_base_freq", 10000.0),
            "tensors": gguf.shown_by_tensors(gguf.list_dense_layers),
        },
        assumes={
            "partial_rotary_factor": 0.5,
            "rope_local_rotary_factor": 1.0,
            **gguf.A_SLIDING_LAYER,
            "rope_type": wrong_if(
                lambda f: rope_type(f["rope_scaling"]) not in ("default", "llama3"),
                "has no rope scaling by layer but Llama 3's",
            ),
        },
        head="stored",
        rope_scalings=("llama3",),
    ),
    mlx=Spelling(
        engine="models/step3p5.py",
        rows=hf.DECODER
        | mlx.SHIFTED_NORMS
        | mlx.EXPERTS
        | {
            "model.layers.{layer}.self_attn.g_proj": "head_gate",
            "model.layers.{layer}.mlp.gate.gate": "router",
            "model.layers.{layer}.mlp.gate.router_bias{|}": "selection_bias",
            "model.layers.{layer}.mlp.share_expert.gate_proj": "shared_gate",
            "model.layers.{layer}.mlp.share_expert.up_proj": "shared_up",
            "model.layers.{layer}.mlp.share_expert.down_proj": "shared_down",
        },
        types={"router": mlx.EIGHT_BITS},
        keys={
            "num_attention_groups": written(lambda facts: facts["num_key_value_heads"]),
            "attention_other_setting": written(
                lambda facts: {
                    "num_attention_heads": facts["num_sliding_attention_heads"],
                    "num_attention_groups": facts["num_key_value_heads"],
                }
            ),
            "rope_parameters": None,
            "rope_theta": written(_rope_by_layer("rope_theta")),
            "partial_rotary_factors": written(_rope_by_layer("partial_rotary_factor")),
            "rope_scaling": written(lambda facts: facts["rope_scaling"]),
            "yarn_only_types": written(["full_attention"]),
            "moe_num_experts": written(lambda facts: facts["num_local_experts"]),
            "moe_top_k": written(lambda facts: facts["num_experts_per_tok"]),
            "moe_layers_enum": written(
                lambda f: ",".join(str(i) for i, on in enumerate(parts.flag_sparse_layers(f)) if on)
            ),
            "norm_expert_weight": written(True),
            "use_head_wise_attn_gate": written(True),
        },
        assumes={
            "attention_bias": False,
            "mlp_bias": False,
            "rope_local_scaling": None,
            "query_pre_attn_scalar": lambda facts: facts["head_dim"],
            "mlp_layer_types": wrong_if(
                lambda facts: "sparse" not in facts["mlp_layer_types"], "needs a layer with experts"
            ),
        },
        head="stored",
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [STEP3P5]

WRAPPERS = [
    Multimodal(
        name="step3p7",
        architecture="Step3p7ForConditionalGeneration",
        releases=("Step 3.7",),
        text="step3p5",
        prefixes=(),
        towers=(step3_vision.TOWER,),
        loaded_as=(
            ("model.multi_modal_projector.", "vit_large_projector."),
            ("model.vision_model.layers.", "vision_model.transformer.resblocks."),
            ("mlp.fc1", "mlp.c_fc"),
            ("mlp.fc2", "mlp.c_proj"),
            ("self_attn.out_proj", "attn.out_proj"),
        ),
        tokens={"image_token_id": "<im_patch>"},
    ),
]
