"""The GGUF keys and limits that mixtures of experts share."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from refold.families.common.gguf import Limit
from refold.families.common.gguf_keys import EXPERTS, ROUTING, SIGMOID, Keys
from refold.families.common.gguf_layers import by_layer
from refold.model.config import Config
from refold.model.mapping.config_map import ConfigKey, Facts, computed, whole
from refold.model.mapping.table import Rows
from refold.model.parts.feed_forward import LEADING_DENSE, MLP_KINDS, mlp_kinds

N_ROUTED = {"n_routed_experts": "num_local_experts"}
NUM_EXPERTS = {"num_experts": "num_local_experts"}
# For a class that reads both keys, and saves the first.
LOCAL_OR_NUM_EXPERTS = {"num_local_experts": "num_local_experts", **NUM_EXPERTS}
SIGMOID_ROUTING: Keys = {**EXPERTS, **ROUTING, "expert_gating_func": computed(SIGMOID)}

# For a family that has no groups of experts, and always makes the weights add up to one.
PLAIN_SIGMOID_ROUTING: Keys = {
    **EXPERTS,
    "expert_gating_func": computed(SIGMOID),
    "expert_weights_scale": ROUTING["expert_weights_scale"],
    "expert_weights_norm": computed(True, bool),
}
SHARED_SIZE = "expert_shared_feed_forward_length"


def _leading(leading: int, facts: Facts) -> Config:
    counted = {LEADING_DENSE: leading} if LEADING_DENSE in facts else {}
    return counted | mlp_kinds({"num_hidden_layers": facts["num_hidden_layers"]}, leading)


# For a family whose config lists its dense layers. llama.cpp has them only at the start.
LISTED_DENSE: Keys = {
    "leading_dense_block_count": ConfigKey(
        MLP_KINDS,
        int,
        0,
        encode=lambda facts: [*facts[MLP_KINDS], "sparse"].index("sparse"),
        decode=_leading,
    )
}
# For a family with no dense MLP, whose config may not size one. llama.cpp wants the key.
NO_MLP: Keys = {
    "feed_forward_length": replace(whole("moe_intermediate_size"), decode=lambda *_: {})
}

SOME_GROUPS = Limit(
    lambda f: (
        (f["n_group"] or 1) > 1 and not f["topk_group"] < f["n_group"] < f["num_local_experts"]
    ),
    "needs fewer groups in use than groups of experts, and fewer groups than experts",
)
ROUTING_LIMITS = (
    SOME_GROUPS,
    Limit(lambda f: not f["n_shared_experts"], "needs a shared expert, and this model has none"),
)
UNGROUPED_HEADS = Limit(
    lambda facts: facts["num_key_value_heads"] != facts["num_attention_heads"],
    "needs as many key/value heads as query heads, and this model has fewer",
)


def projections(module: str, prefix: str = "") -> Rows:
    """Return transformers' rows for the roles `gate`, `up` and `down`, each after `prefix`."""
    return {f"{module}{name}_proj": prefix + name for name in ("gate", "up", "down")}


def by_block(
    sizes: Callable[[Facts], Sequence[float]], decode: Callable[[list[int], Facts], Config]
) -> ConfigKey:
    """Like `by_layer`, for an array that goes on through the prediction layers."""
    return replace(by_layer(lambda _: 0, decode), encode=sizes)


def dense_layers_shown(names: Collection[str]) -> Facts:
    """List the dense and sparse layers of a GGUF that has no key for them."""
    blocks = sum(name.endswith(".attn_norm.weight") for name in names)
    layers = range(blocks - sum(name.endswith(".nextn.enorm.weight") for name in names))
    routed = (f"blk.{layer}.ffn_gate_inp.weight" in names for layer in layers)
    return {MLP_KINDS: ["sparse" if flag else "dense" for flag in routed]}
