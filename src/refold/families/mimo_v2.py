"""MiMo-V2-Flash: values smaller than keys, and sliding layers with sinks and twice the heads."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf, Limit
from refold.families.common.gguf_keys import EXPERTS, ROUTING, SIGMOID, Keys
from refold.families.common.hf import ATTENTION, InHf
from refold.families.common.mixtures import N_ROUTED, SOME_GROUPS, by_block, dense_layers_shown
from refold.model.config import LOCAL_ROPE, Config, rope_type, with_rope_by_layer_type
from refold.model.family import Family
from refold.model.mapping.config_map import Facts, real, whole, written, zero_is
from refold.model.mapping.table import under
from refold.model.part import Varying, When, of_kind
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import (
    MLP_KINDS,
    SIGMOID_EXPERTS,
    dense_where_listed,
    mlp,
    mlp_kinds,
)
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import FULL, SLIDING

_GROUPS, _PREDICTION = "num_key_value_heads", "num_nextn_predict_layers"
_SCALE, _LOCAL_BASE = "attention_value_scale", LOCAL_ROPE["rope_theta"]
_SLIDING = Varying(
    attention(sinks=True, value_size="v_head_dim"),
    {_GROUPS: lambda facts: 2 * facts[_GROUPS], "rope_theta": _LOCAL_BASE},
)
_TOWER = decoder(
    (ATTN_NORM, When(of_kind(SLIDING), _SLIDING, attention(value_size="v_head_dim"))),
    (MLP_NORM, dense_where_listed(SIGMOID_EXPERTS)),
    prediction=(_PREDICTION, (ATTN_NORM, _SLIDING, MLP_NORM, mlp())),
)


def _derived(facts: Config) -> Config:
    """The release's config has keys of its own, and counts the window without the token itself."""
    usual = [i and (i + 1) % 6 for i in range(facts["num_hidden_layers"])]
    kinds = [SLIDING if flag else FULL for flag in facts.get("hybrid_layer_pattern") or usual]
    sparse = ["sparse" if flag else "dense" for flag in facts.get("moe_layer_freq") or ()]
    size = facts.get("sliding_window_size")
    return {
        "layer_types": facts["layer_types"] or kinds,
        "sliding_window": size + 1 if size else facts["sliding_window"],
        **mlp_kinds(facts | {MLP_KINDS: facts[MLP_KINDS] or sparse}, 1),
        **{key: facts[key] or 1.0 for key in (_SCALE, "routed_scaling_factor")},
    }


_PREDICTING = "model.mtp.layers.{prediction}."
_OWN_NAMES = {"enorm": "next_embed_norm", "hnorm": "next_hidden_norm", "eh_proj": "next_join"}
_OWN_NAMES |= {"pre_mlp_layernorm": "mlp_norm", "final_layernorm": "next_final_norm"}
_HF = InHf(
    {ATTENTION + "attention_sink_bias{|}": "sinks", **under(_PREDICTING, _OWN_NAMES)}
    | {"model.layers.{layer}.post_attention_layernorm": "mlp_norm"},
    older=({ATTENTION + "sinks{|}": "sinks"},),
    prediction_prefix=_PREDICTING,
    saved=with_rope_by_layer_type,
)


def _sliding(facts: Facts) -> list[int]:
    return [int(kind == SLIDING) for kind in facts["layer_types"]] + [1] * facts[_PREDICTION]


def _layer_types(flags: list[int], facts: Facts) -> Config:
    kinds = [SLIDING if flag else FULL for flag in flags]
    return {"layer_types": kinds, _GROUPS: facts["_groups"][0] // (1 + flags[0])}


_KEYS: Keys = {
    **EXPERTS,
    **{key: ROUTING[key] for key in ("expert_group_count", "expert_group_used_count")},
    "expert_gating_func": written(SIGMOID),
    "attention.head_count_kv": by_block(
        lambda facts: [facts[_GROUPS] * (1 + flag) for flag in _sliding(facts)],
        lambda sizes, _: {"_groups": sizes},
    ),
    "attention.value_length": whole("v_head_dim", required=True),
    "attention.value_scale": zero_is(1.0, real(_SCALE)),
    "attention.sliding_window": whole("sliding_window", required=True),
    "attention.sliding_window_pattern": by_block(_sliding, _layer_types),
    "rope.freq_base_swa": real(_LOCAL_BASE, 10000.0),
}
_UNSCALED = Limit(
    lambda f: rope_type(f["rope_scaling"]) != "default", "has no rope scaling by layer"
)
_GGUF = InGguf(
    "mimo2",
    {"blk.{layer}.layer_output_norm": "next_final_norm"},
    _KEYS,
    {"routed_scaling_factor": 1.0, "norm_topk_prob": True},
    biases="",
    head="required",
    limits=(SOME_GROUPS, _UNSCALED),
    shown=dense_layers_shown,
    predicts=True,
)

MIMO_V2_FLASH = Family(
    "mimo_v2_flash",
    "MiMoV2FlashForCausalLM",
    _TOWER,
    defaults(vocab=152576, ff=16384, layers=48, heads=64, kv_heads=4, head_dim=192, v_head_dim=128)
    | defaults({}, context=131072, rms_norm_eps=1e-5, expert_ff=2048, experts=256, top_k=8)
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": True}
    | dict.fromkeys(LOCAL_ROPE.values())
    | {"rope_theta": 5e6, _LOCAL_BASE: 1e4, "partial_rotary_factor": 0.334, _SCALE: 0.707}
    | {"sliding_window": 129, "layer_types": None, MLP_KINDS: None, _PREDICTION: 3},
    (_HF, _GGUF),
    biases={"q k v": "attention_bias"},
    renamed=N_ROUTED,
    aliases={"layernorm_epsilon": "rms_norm_eps", "swa_rope_theta": _LOCAL_BASE},
    derive=_derived,
)

FAMILIES = [MIMO_V2_FLASH]
