"""Cohere's mixtures: Command A's parallel block, with either kind of norm."""

from refold.containers.documents import Document
from refold.families.cohere import COHERE, HF_PAIRS, KEYS
from refold.families.common.defaults import defaults
from refold.families.common.gguf import JOINED_EXPERTS, PAIRS, InGguf
from refold.families.common.gguf_keys import EXPERT_COUNTS, ROUTING, SIGMOID, SOFTMAX, Keys
from refold.families.common.gguf_layers import SLIDING_AFTER_FULL
from refold.families.common.hf import ATTENTION_BIAS, InHf
from refold.families.common.mixtures import LISTED_DENSE, NUM_EXPERTS
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import coded, whole
from refold.model.part import LAYER, Part, When
from refold.model.parts.attention import attention
from refold.model.parts.decoder import PARALLEL, decoder
from refold.model.parts.feed_forward import MLP_KINDS, experts, mlp, mlp_kinds, shared_experts
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS, RMS_NORMS
from refold.model.parts.positions import SLIDING, full_every, rotary_where

_DENSE_SIZE, _DENSE_PERIOD = "prefix_dense_intermediate_size", "prefix_dense_sliding_window_pattern"
_PERIOD, _SCORING = "sliding_window_pattern", "expert_selection_fn"
_SHARED, _COMBINING = "n_shared_experts", "shared_expert_combination_strategy"


def _is_dense(facts: Config) -> bool:
    return bool(facts[MLP_KINDS][facts[LAYER]] == "dense")


def _rotates(facts: Config) -> bool:
    sliding = facts["layer_types"][facts[LAYER]] == SLIDING
    return sliding or (_is_dense(facts) and facts[_DENSE_PERIOD] == 1)


def _derived(facts: Config) -> Config:
    """The dense layers have a period of their own. A softmax is over the chosen experts."""
    dense = facts.get("first_k_dense_replace") or 0
    runs = ((_DENSE_PERIOD, dense), (_PERIOD, facts["num_hidden_layers"] - dense))
    usual = [kind for key, n in runs for kind in full_every(facts[key], {"num_hidden_layers": n})]
    return {
        **mlp_kinds(facts, dense),
        "layer_types": facts["layer_types"] or usual,
        "norm_topk_prob": facts["norm_topk_prob"] or facts[_SCORING] == "softmax",
        _SCORING: facts[_SCORING],
        _DENSE_SIZE: facts[_DENSE_SIZE] or facts["intermediate_size"],
    }


def _normalizes_a_softmax(keys: Document) -> bool:
    return keys.get("expert_gating_func") != SOFTMAX or bool(keys.get("expert_weights_norm"))


_MIXTURE = (experts(), shared_experts(), When(_SHARED, Part(facts=(_COMBINING,))))
_KEYS: Keys = {
    **KEYS,
    **EXPERT_COUNTS,
    **LISTED_DENSE,
    **{key: ROUTING[key] for key in ("expert_shared_count", "expert_weights_norm")},
    "feed_forward_length": whole(_DENSE_SIZE, required=True),
    "expert_feed_forward_length": whole("intermediate_size", required=True),
    "expert_gating_func": coded(_SCORING, {SOFTMAX: "softmax", SIGMOID: "sigmoid"}, SIGMOID),
    "attention.sliding_window": whole("sliding_window", required=True),
    "attention.sliding_window_pattern": SLIDING_AFTER_FULL,
}

COHERE2_MOE = Family(
    "cohere2_moe",
    "Cohere2MoeForCausalLM",
    decoder(
        (ATTN_NORM, attention(positions=rotary_where(_rotates))),
        (When(_is_dense, mlp(_DENSE_SIZE), _MIXTURE), PARALLEL),
        norms=When("rms_norm_eps", RMS_NORMS, LAYER_NORMS),
    ),
    defaults(COHERE.defaults, rope_theta=1e4, head_dim=128, experts=8, top_k=2, sliding_window=4096)
    | dict.fromkeys(("rms_norm_eps", "layer_types", MLP_KINDS, _DENSE_SIZE))
    | {_PERIOD: 4, _DENSE_PERIOD: 1, _SHARED: 0, _COMBINING: "average", _SCORING: "softmax"}
    | {"norm_topk_prob": True},
    (
        InHf(HF_PAIRS),
        InGguf("cohere2moe", PAIRS, _KEYS, older=(JOINED_EXPERTS,), claims=_normalizes_a_softmax),
    ),
    biases=ATTENTION_BIAS,
    renamed={**NUM_EXPERTS, "num_shared_experts": _SHARED},
    derive=_derived,
)

FAMILIES = [COHERE2_MOE]
