"""The MLP and the mixture of experts."""

from typing import Any

from refold.basics import limits
from refold.model.config import Config
from refold.model.part import (
    EXPERT_AXIS,
    LAYER,
    Part,
    Parts,
    Size,
    When,
    count,
    first,
    of_kind,
    roles,
)
from refold.model.traits import Trait

MLP_KINDS, LEADING_DENSE = "mlp_layer_types", "first_k_dense_replace"
_SAME_ACTIVATION = {
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
    "swish": "silu",
}


def _activation(facts: Config) -> Config:
    return {"hidden_act": _SAME_ACTIVATION.get(facts["hidden_act"], facts["hidden_act"])}


def _projections(prefix: str, inner: str, gated: bool) -> dict[str, str]:
    inward = {f"{prefix}{name}": f"{inner}* | hidden" for name in ("gate", "up")[not gated :]}
    return inward | {f"{prefix}down": f"hidden | {inner}*"}


def mlp(size: Size = "intermediate_size", *, gated: bool = True, prefix: str = "") -> Part:
    """Return the roles `gate`, `up` and `down`, each after `prefix`."""
    return Part(
        roles(**_projections(prefix, "ff", gated)),
        {"hidden": "hidden_size", "ff": size},
        restate=_activation,
        restated=("hidden_act",),
    )


def shared_expert(size: Size, *, gated: bool = True) -> Part:
    """Return an MLP that every token passes, beside its routed experts."""
    return mlp(size, gated=gated, prefix="shared_")


def shared_experts(count_key: str = "n_shared_experts") -> When:
    """Shared experts of the routed ones' size, which are stored as one wider MLP."""
    return When(count_key, shared_expert(lambda f: f["moe_intermediate_size"] * f[count_key]))


# The shared expert's output is multiplied by a sigmoid of this one row.
SHARED_WEIGHT = Part(
    roles(Trait.ROUTER | Trait.FLOAT32, shared_router="one | hidden"),
    {"one": 1, "hidden": "hidden_size"},
)


def _expert_size(facts: Config) -> Config:
    own = "moe_intermediate_size"
    return {own: facts[own if own in facts else "intermediate_size"]}


def experts(*, gated: bool = True, selection_bias: bool = False, **routing: Any) -> Part:
    """Return a router and its experts.

    `routing` gives the facts of the router that the family's code fixes, such as `scoring_func`.
    Those that its config states belong among the family's defaults.
    """
    held = roles(Trait.ROUTER | Trait.FLOAT32, router=f"{EXPERT_AXIS} | hidden")
    held |= roles(Trait.ROUTER, selection_bias=EXPERT_AXIS) if selection_bias else {}
    return Part(
        held | roles(Trait.EXPERT, **_projections("expert_", "expert_ff", gated)),
        {
            "hidden": "hidden_size",
            EXPERT_AXIS: lambda facts: count(facts, "num_local_experts", limits.EXPERTS),
            "expert_ff": "moe_intermediate_size",
        },
        ("num_local_experts", "num_experts_per_tok"),
        routing,
        unread=("moe_intermediate_size",),
        derive=_expert_size,
        restate=_activation,
        restated=("hidden_act", "intermediate_size"),
    )


# DeepSeek-V3's, which many later families have.
SIGMOID_EXPERTS = experts(selection_bias=True, scoring_func="sigmoid")
SIGMOID_MIXTURE = (SIGMOID_EXPERTS, shared_experts())


def dense_first(mixture: Parts, count_key: str = LEADING_DENSE) -> When:
    """Return an MLP for as many leading layers as the config says, and then a mixture."""
    return When(first(count_key), mlp(), mixture)


def _on_a_sparse_step(facts: Config) -> bool:
    step, dense = facts["decoder_sparse_step"] or 1, facts["mlp_only_layers"] or ()
    return facts[LAYER] not in dense and (facts[LAYER] + 1) % step == 0


def dense_between(mixture: Parts) -> When:
    """Return a mixture at every `decoder_sparse_step` but `mlp_only_layers`, else an MLP."""
    return When(_on_a_sparse_step, mixture, mlp())


def dense_where_listed(mixture: Parts) -> When:
    """Return an MLP or a mixture, as the config lists them."""
    return When(of_kind("sparse", MLP_KINDS), mixture, mlp())


def mlp_kinds(facts: Config, leading: int) -> Config:
    """Return the stated list of dense and sparse layers, or else one with leading dense ones."""
    usual = ["dense" if i < leading else "sparse" for i in range(facts["num_hidden_layers"])]
    return {MLP_KINDS: facts.get(MLP_KINDS) or usual}


def count_leading_dense(facts: Config) -> int:
    return int([*facts[MLP_KINDS], "sparse"].index("sparse"))


def flag_sparse_layers(facts: Config) -> list[int]:
    return [int(kind == "sparse") for kind in facts[MLP_KINDS]]
