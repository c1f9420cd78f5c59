"""What several of llama.cpp's architectures assume. Each family names the file that says so."""

import math

from refold.model.assumptions import DEFAULT, Assumption, Assumptions, wrong_if
from refold.model.config import Facts, rope_type
from refold.model.parts.positions import SLIDING

EVEN_HEADS: Assumptions = {
    "head_dim": wrong_if(
        lambda facts: facts["num_attention_heads"] * facts["head_dim"] != facts["hidden_size"],
        "needs heads that add up to the hidden size, and these do not",
    )
}
UNGROUPED_HEADS: Assumptions = {
    "num_key_value_heads": wrong_if(
        lambda facts: facts["num_key_value_heads"] != facts["num_attention_heads"],
        "needs as many key/value heads as query heads, and this model has fewer",
    )
}
A_SLIDING_LAYER: Assumptions = {
    "layer_types": wrong_if(
        lambda facts: not facts["sliding_window"] or SLIDING not in facts["layer_types"],
        "needs a layer with a sliding window, and this model has none",
    )
}
# llama.cpp has one GELU, read from a table that is coarser than the differences between them.
ANY_GELU: Assumptions = {"hidden_act": Assumption(DEFAULT, kept=True)}
SOME_GROUPS: Assumptions = {
    "n_group": wrong_if(
        lambda f: (
            (f["n_group"] or 1) > 1 and not f["topk_group"] < f["n_group"] < f["num_local_experts"]
        ),
        "needs fewer groups in use than groups of experts, and fewer groups than experts",
    )
}
A_SHARED_EXPERT: Assumptions = {
    "n_shared_experts": wrong_if(
        lambda facts: not facts["n_shared_experts"],
        "needs a shared expert, and this model has none",
    )
}


def _has_own_yarn_gain(facts: Facts) -> bool:
    scaling = facts["rope_scaling"] or {}
    if rope_type(scaling) != "yarn" or not (gain := scaling.get("attention_factor")):
        return False
    return not math.isclose(gain, 1 + 0.1 * math.log(scaling["factor"]), rel_tol=1e-5)


ONE_ROPE_GAIN: Assumptions = {
    "attention_factor": wrong_if(
        _has_own_yarn_gain, "applies YaRN's attention_factor to the sliding layers too"
    )
}


def needs_biases(switch: str) -> Assumption:
    return wrong_if(
        lambda facts: not facts[switch], f"needs biases, and this model's {switch} is off"
    )
