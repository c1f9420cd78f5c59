"""The GGUF keys that mixtures of experts share."""

from collections.abc import Collection
from dataclasses import replace

from refold.model.config import Config, Facts
from refold.model.keys import ConfigKey, Keys, bool_key, computed, float_key, int_key, zero_is
from refold.model.parts.feed_forward import LEADING_DENSE, MLP_KINDS, mlp_kinds

EXPERT_COUNTS: Keys = {
    "expert_count": int_key("num_local_experts", required=True),
    "expert_used_count": int_key("num_experts_per_tok", required=True),
}
EXPERT_SIZES: Keys = {
    **EXPERT_COUNTS,
    "expert_feed_forward_length": int_key("moe_intermediate_size", required=True),
}
ROUTING: Keys = {
    "leading_dense_block_count": int_key("first_k_dense_replace", 0),
    "expert_shared_count": int_key("n_shared_experts", 0),
    "expert_group_count": zero_is(1, int_key("n_group")),
    "expert_group_used_count": zero_is(1, int_key("topk_group")),
    "expert_weights_scale": zero_is(1.0, float_key("routed_scaling_factor")),
    "expert_weights_norm": bool_key("norm_topk_prob", False),
}
SOFTMAX, SIGMOID = 1, 2  # values of `expert_gating_func`
SIGMOID_ROUTING: Keys = {**EXPERT_SIZES, **ROUTING, "expert_gating_func": computed(SIGMOID)}

# For a family that has no groups of experts, and always makes the weights add up to one.
PLAIN_SIGMOID_ROUTING: Keys = {
    **EXPERT_SIZES,
    "expert_gating_func": computed(SIGMOID),
    "expert_weights_scale": ROUTING["expert_weights_scale"],
    "expert_weights_norm": computed(True, bool),
}
SHARED_SIZE = "expert_shared_feed_forward_length"


def _decode_leading(leading: int, facts: Facts) -> Config:
    counted = {LEADING_DENSE: leading} if LEADING_DENSE in facts else {}
    return counted | mlp_kinds({"num_hidden_layers": facts["num_hidden_layers"]}, leading)


# For a family whose config lists its dense layers. llama.cpp has them only at the start.
LISTED_DENSE: Keys = {
    "leading_dense_block_count": ConfigKey(
        MLP_KINDS,
        int,
        0,
        encode=lambda facts: [*facts[MLP_KINDS], "sparse"].index("sparse"),
        decode=_decode_leading,
    )
}
# For a family with no dense MLP, whose config may not size one. llama.cpp wants the key.
NO_MLP: Keys = {
    "feed_forward_length": replace(int_key("moe_intermediate_size"), decode=lambda *_: {})
}


def list_dense_layers(names: Collection[str]) -> Facts:
    """List the dense and sparse layers of a GGUF that has no key for them."""
    blocks = sum(name.endswith(".attn_norm.weight") for name in names)
    layers = range(blocks - sum(name.endswith(".nextn.enorm.weight") for name in names))
    routed = (f"blk.{layer}.ffn_gate_inp.weight" in names for layer in layers)
    return {MLP_KINDS: ["sparse" if flag else "dense" for flag in routed]}
