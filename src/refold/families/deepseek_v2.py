"""DeepSeek-V2: latent attention, and experts that are scored by a softmax."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import Limit
from refold.families.common.gguf_keys import SOFTMAX
from refold.families.common.latent import (
    ALL_HEADS,
    LATENT_BIASES,
    LATENT_BLOCK,
    LATENT_MIXTURE,
    latent_sizes,
)
from refold.families.common.mixtures import N_ROUTED
from refold.families.deepseek_v3 import gating_of
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import computed
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import dense_first, experts, shared_experts

_GROUPED = "group_limited_greedy"
_LIMITS = (
    Limit(
        lambda f: f["n_group"] > 1,
        "ranks a group of experts by its two best scores, and this model by its best",
        refuses=False,
    ),
    Limit(
        lambda f: f["norm_topk_prob"], "obeys norm_topk_prob, unlike transformers", refuses=False
    ),
)
_GGUF = replace(
    LATENT_MIXTURE,
    name="deepseek2",
    keys={**LATENT_MIXTURE.keys, "expert_gating_func": computed(SOFTMAX)},
    implied={**ALL_HEADS, "topk_method": lambda f: _GROUPED if f["n_group"] > 1 else "greedy"},
    limits=(*LATENT_MIXTURE.limits, *_LIMITS),
    claims=lambda keys: gating_of(keys) == SOFTMAX,
)


def _groups(facts: Config) -> Config:
    grouped = facts["topk_method"] == _GROUPED
    return {key: (grouped and facts[key]) or 1 for key in ("n_group", "topk_group")}


DEEPSEEK_V2 = Family(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    decoder(LATENT_BLOCK, dense_first((experts(), shared_experts()))),
    defaults(vocab=102400, expert_ff=1407, experts=64, top_k=None, n_shared_experts=2)
    | defaults(latent_sizes(q=1536), n_group=None, topk_group=None, topk_method="greedy")
    | {"routed_scaling_factor": 1.0, "norm_topk_prob": False, "first_k_dense_replace": 0},
    (_GGUF,),
    biases={**LATENT_BIASES, "gate up down shared_gate shared_up shared_down": "mlp_bias"},
    renamed=N_ROUTED,
    derive=_groups,
)

FAMILIES = [DEEPSEEK_V2]
