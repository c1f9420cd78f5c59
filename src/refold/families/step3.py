"""Step 3.5, the language model of Step 3.7: gated heads, whose number depends on the window."""

from typing import Any

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf, Limit
from refold.families.common.gguf_keys import Keys
from refold.families.common.gguf_limits import NEEDS_WINDOW
from refold.families.common.hf import ATTENTION, FUSED_EXPERTS, LAYER, LLAMA_BIASES, MLP, InHf
from refold.families.common.mixtures import (
    N_ROUTED,
    PLAIN_SIGMOID_ROUTING,
    SHARED_SIZE,
    dense_layers_shown,
    projections,
)
from refold.families.common.multimodal import Multimodal
from refold.model import part
from refold.model.config import LOCAL_ROPE, Config, lookup, rope_type, with_rope_by_layer_type
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, Facts, computed, real, whole, written
from refold.model.mapping.table import stack, under
from refold.model.parts.attention import attention, head_gate
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import (
    MLP_KINDS,
    SIGMOID_EXPERTS,
    dense_where_listed,
    mlp,
    shared_expert,
)
from refold.model.parts.norms import ATTN_NORM, MLP_NORM, rms_norms
from refold.model.parts.positions import FULL, LOCAL_ROTARY, SLIDING, local_rope

_LAYERS, _PREDICTION, _LATER = "num_hidden_layers", "num_nextn_predict_layers", "mtp_layer_types"
_HEADS, _LOCAL_HEADS = "num_attention_heads", "num_sliding_attention_heads"
_FRACTION, _SCALAR, _SHARED = "partial_rotary_factor", "query_pre_attn_scalar", "share_expert_dim"
_LIMITS = {"swiglu_clamp_exp": "swiglu_limits", "swiglu_clamp_shexp": "swiglu_limits_shared"}


def _sliding(facts: Facts) -> list[bool]:
    """Flag the layers that have a window, and then the prediction layers."""
    return [kind == SLIDING for kind in (*facts["layer_types"], *facts[_LATER])]


def _heads(facts: Facts) -> list[int]:
    return [facts[_LOCAL_HEADS if flag else _HEADS] for flag in _sliding(facts)]


def _rope(facts: Config, kinds: list[str]) -> Config:
    """Releases list a base and a fraction for each layer. The first layer of each kind decides."""
    stated = {"rope_theta": facts["rope_theta"] or 1e4, _FRACTION: facts[_FRACTION] or 1.0}
    local = {LOCAL_ROPE[key]: facts[LOCAL_ROPE[key]] for key in stated}
    lists = {"rope_theta": facts["rope_theta"], _FRACTION: facts.get("partial_rotary_factors")}
    for key, each in lists.items():
        if isinstance(each, list):
            first = dict(reversed([*zip(kinds, each, strict=False)]))
            stated[key], local[LOCAL_ROPE[key]] = first.get(FULL, each[0]), first.get(SLIDING)
    return stated | local_rope(stated | local)


def _mlp_kinds(facts: Config) -> list[str]:
    layers, numbers = range(facts[_LAYERS]), facts.get("moe_layers_enum")
    if isinstance(numbers, str):
        numbers = [int(number) for number in numbers.split(",") if number.strip()]
    usual = facts.get("moe_layer_freq") or [layer >= 3 for layer in layers]
    flags = usual if numbers is None else [layer in numbers for layer in layers]
    return facts[MLP_KINDS] or ["sparse" if flag else "dense" for flag in flags]


def _derived(facts: Config) -> Config:
    """The lists of a release go on through the prediction layers."""
    layers, more = facts[_LAYERS], facts[_PREDICTION] or 0
    kinds = facts["layer_types"] or [FULL] * layers
    other_heads = lookup(facts, f"attention_other_setting.{_HEADS}") or facts[_HEADS]
    limits = {key: (facts[key] or [0] * layers)[:layers] for key in _LIMITS.values()}
    return {
        **_rope(facts, kinds),
        **{key: [float(limit or 0) for limit in each] for key, each in limits.items()},
        "layer_types": kinds[:layers],
        _LATER: (kinds[layers:] or facts[_LATER] or [FULL] * more)[:more],
        MLP_KINDS: _mlp_kinds(facts)[:layers],
        _LOCAL_HEADS: facts[_LOCAL_HEADS] or other_heads,
        _SCALAR: facts[_SCALAR] or facts["head_dim"],
        "hidden_act": "silu",
    }


_GATED = (attention(qk_norm="shared"), head_gate("sigmoid"))
_BLOCK = (ATTN_NORM, part.Varying(_GATED, {_HEADS: lambda f: _heads(f)[f[part.LAYER]]}), MLP_NORM)
_TOWER = decoder(
    (_BLOCK, LOCAL_ROTARY, dense_where_listed((SIGMOID_EXPERTS, shared_expert(_SHARED)))),
    part.Part(restated=(_LOCAL_HEADS, _LATER)),
    norms=rms_norms(offset=1.0),
    prediction=(_PREDICTION, (_BLOCK, mlp())),
)
_RELEASED = {
    **{name: stack(role) for name, role in projections(f"{LAYER}moe.", "expert_").items()},
    **under(f"{LAYER}moe.", {"gate": "router", "router_bias{|}": "selection_bias"}),
    **projections(f"{LAYER}share_expert.", "shared_"),
}
_HF = InHf(
    {f"{ATTENTION}g_proj": "head_gate"}
    | under(f"{LAYER}transformer.shared_head.", {"norm": "next_final_norm", "output": "next_head"}),
    {"fused": _RELEASED},
    older=(
        {**FUSED_EXPERTS, **projections(f"{MLP}shared_experts.", "shared_")}
        | under(MLP, {"gate": "router", "gate.e_score_correction_bias{|}": "selection_bias"}),
    ),
    only_wrapped=True,
    saved=with_rope_by_layer_type,
)


def _each(stored: Any, facts: Facts) -> list[Any]:
    blocks = facts[_LAYERS] + facts[_PREDICTION]
    return stored if isinstance(stored, list) else [stored] * blocks


def _kinds(flags: list[bool], facts: Facts) -> Config:
    kinds = [SLIDING if flag else FULL for flag in flags]
    heads = dict(zip(kinds, facts["_heads"], strict=True))
    if [heads[kind] for kind in kinds] != facts["_heads"]:
        raise ValueError("layers of one kind differ in their heads")
    return {
        "layer_types": kinds[: facts[_LAYERS]],
        _LATER: kinds[facts[_LAYERS] :],
        _HEADS: heads.get(FULL, facts[_HEADS]),
        _LOCAL_HEADS: heads.get(SLIDING),
    }


def _limits(fact: str) -> ConfigKey:
    return ConfigKey(
        fact,
        encode=lambda f: f[fact] + [0.0] * f[_PREDICTION],
        decode=lambda stored, f: {fact: _each(stored, f)[: f[_LAYERS]]},
    )


_KEYS: Keys = {
    **PLAIN_SIGMOID_ROUTING,
    **{key: _limits(fact) for key, fact in _LIMITS.items()},
    SHARED_SIZE: whole(_SHARED, required=True),
    "leading_dense_block_count": written(lambda f: [*f[MLP_KINDS], "sparse"].index("sparse")),
    "moe_every_n_layers": written(1),
    "attention.head_count": ConfigKey(
        required=True,
        encode=_heads,
        decode=lambda stored, f: {"_heads": _each(stored, f), _HEADS: _each(stored, f)[0]},
    ),
    "attention.sliding_window": whole("sliding_window", required=True),
    "attention.sliding_window_pattern": ConfigKey(
        kind=list, required=True, encode=_sliding, decode=_kinds
    ),
    "rope.dimension_count": computed(lambda facts: facts["head_dim"]),
    "rope.freq_base_swa": real(LOCAL_ROPE["rope_theta"], 1e4),
}
_OTHER_SCALING = Limit(
    lambda f: rope_type(f["rope_scaling"]) not in ("default", "llama3"),
    "has no rope scaling by layer but Llama 3's",
)
_GGUF = InGguf(
    "step35",
    {"blk.{layer}.attn_gate": "head_gate"},
    _KEYS,
    {_FRACTION: 0.5, LOCAL_ROPE[_FRACTION]: 1.0},
    head="required",
    rope_factors=("llama3",),
    rotates=0.5,
    limits=(NEEDS_WINDOW, _OTHER_SCALING),
    shown=dense_layers_shown,
    predicts=True,
)

STEP3P5 = Family(
    "step3p5",
    "Step3p5ForCausalLM",
    _TOWER,
    defaults(vocab=128815, ff=11264, layers=45, heads=64, kv_heads=8, head_dim=128, context=128000)
    | defaults({_SHARED: 1280}, expert_ff=1280, experts=288, top_k=8, rms_norm_eps=1e-5)
    | dict.fromkeys((*LOCAL_ROPE, *LOCAL_ROPE.values(), *_LIMITS.values(), _LOCAL_HEADS, _SCALAR))
    | dict.fromkeys(("sliding_window", "layer_types", MLP_KINDS, _LATER))
    | {"routed_scaling_factor": 1.0, _PREDICTION: 0},
    (_HF, _GGUF),
    biases={**LLAMA_BIASES, "shared_gate shared_up shared_down": "mlp_bias"},
    renamed={**N_ROUTED, "moe_router_scaling_factor": "routed_scaling_factor"},
    aliases={"num_attention_groups": "num_key_value_heads", "share_expert_dims": _SHARED}
    | {"moe_num_experts": "num_local_experts", "moe_top_k": "num_experts_per_tok"},
    derive=_derived,
)

FAMILIES = [STEP3P5]
WRAPPERS = [Multimodal("step3p7", "Step3p7ForConditionalGeneration", STEP3P5.name, ())]
