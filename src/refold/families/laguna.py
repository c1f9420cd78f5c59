"""Poolside's Laguna: gated attention, with heads and rotary positions that differ by layer."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import Keys
from refold.families.common.gguf_layers import SLIDING_AFTER_FULL, by_layer
from refold.families.common.hf import ATTENTION, ATTENTION_BIAS, MLP, InHf
from refold.families.common.mixtures import (
    LISTED_DENSE,
    NUM_EXPERTS,
    PLAIN_SIGMOID_ROUTING,
    SHARED_SIZE,
    projections,
)
from refold.model.config import ABSENT, LOCAL_ROPE, Config, with_rope_by_layer_type
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, Facts, real, whole
from refold.model.mapping.table import under
from refold.model.part import LAYER, Varying
from refold.model.parts.attention import attention, head_gate
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import (
    MLP_KINDS,
    SIGMOID_EXPERTS,
    dense_where_listed,
    mlp_kinds,
    shared_expert,
)
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import (
    FULL,
    LOCAL_ROTARY,
    SLIDING,
    local_rope,
    rotary_fraction,
)
from refold.tensors.tensor import Tensors

_HEADS, _EACH = "num_attention_heads", "num_attention_heads_per_layer"
_SHARED, _FRACTION = "shared_expert_intermediate_size", "partial_rotary_factor"
_LOCAL_BASE, _LOCAL_FRACTION = LOCAL_ROPE["rope_theta"], LOCAL_ROPE[_FRACTION]
_USUAL_ROPE = {"rope_theta": 5e5, _FRACTION: 0.5, _LOCAL_BASE: 1e4, _LOCAL_FRACTION: 1.0}
_GATE = head_gate(
    "softplus", lambda f: 1 if f["gating"] in (True, "per-head") else f["head_dim"], "gating"
)
_ATTENTION = Varying((attention(qk_norm="shared"), _GATE), {_HEADS: lambda f: f[_EACH][f[LAYER]]})
_MIXTURE = (SIGMOID_EXPERTS, shared_expert(_SHARED))


def _derived(facts: Config) -> Config:
    """The class's rotary defaults hold only if the config has no `rope_parameters` at all."""
    stated = {_FRACTION: facts[_FRACTION] or 1.0}
    layers = facts["num_hidden_layers"]
    return {
        **(stated | local_rope(facts | stated) if facts["rope_theta"] else _USUAL_ROPE),
        **mlp_kinds(facts, 1),
        "gating": True if facts["gating"] is None else facts["gating"],
        "layer_types": facts["layer_types"] or [FULL] * layers,
        _EACH: facts[_EACH] or [facts[_HEADS]] * layers,
    }


def _window(size: int, facts: Facts) -> Config:
    unwindowed = {"layer_types": [FULL] * facts["num_hidden_layers"]}
    return {"sliding_window": size} if size else unwindowed


def _gating(tensors: Tensors) -> Facts:
    gate, queries = (tensors.get(f"blk.0.attn_{name}.weight") for name in ("gate", "q"))
    return {"gating": "per-element" if gate and queries and gate.rows == queries.rows else True}


_KEYS: Keys = {
    **PLAIN_SIGMOID_ROUTING,
    **LISTED_DENSE,
    SHARED_SIZE: whole(_SHARED, required=True),
    "attention.head_count": by_layer(
        lambda f: f[_EACH][f[LAYER]], lambda each, _: {_HEADS: each[0], _EACH: each}
    ),
    "attention.sliding_window_pattern": SLIDING_AFTER_FULL,
    "attention.sliding_window": ConfigKey(
        "sliding_window",
        int,
        0,
        encode=lambda f: f["sliding_window"] if SLIDING in f["layer_types"] else ABSENT,
        decode=_window,
    ),
    "rope.freq_base_swa": real(_LOCAL_BASE),
    "rope.dimension_count_swa": ConfigKey(
        _LOCAL_FRACTION,
        int,
        encode=lambda f: int(f["head_dim"] * f[_LOCAL_FRACTION]),
        decode=lambda size, f: {_LOCAL_FRACTION: rotary_fraction(size, f["head_dim"])},
    ),
}
_BIAS = "e_score_correction_bias{|}"
_HF = InHf(
    {f"{ATTENTION}g_proj": "head_gate", f"{MLP}experts.{_BIAS}": "selection_bias"}
    | projections(f"{MLP}shared_expert.", "shared_"),
    older=(
        under(
            MLP, {f"gate.{_BIAS}": "selection_bias", **projections("shared_experts.", "shared_")}
        ),
    ),
    saved=with_rope_by_layer_type,
)
_GGUF = InGguf(
    "laguna", {"blk.{layer}.attn_gate": "head_gate"}, _KEYS, shown=_gating, yarn_betas=True
)

LAGUNA = Family(
    "laguna",
    "LagunaForCausalLM",
    decoder(ATTN_NORM, _ATTENTION, LOCAL_ROTARY, MLP_NORM, dense_where_listed(_MIXTURE)),
    defaults(vocab=100352, hidden=2048, ff=8192, layers=40, heads=48, kv_heads=8, head_dim=128)
    | defaults({_SHARED: 512}, context=131072, expert_ff=512, experts=256, top_k=8)
    | dict.fromkeys((*LOCAL_ROPE, *LOCAL_ROPE.values(), "layer_types", MLP_KINDS, _EACH))
    | {"sliding_window": 512, "routed_scaling_factor": 1.0, "moe_router_logit_softcapping": 0.0}
    | {"moe_apply_router_weight_on_input": False, "gating": None},
    (_HF, _GGUF),
    biases=ATTENTION_BIAS,
    renamed={**NUM_EXPERTS, "moe_routed_scaling_factor": "routed_scaling_factor"},
    derive=_derived,
)

FAMILIES = [LAGUNA]
