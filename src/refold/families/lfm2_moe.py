"""LFM2 with experts."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import Limit
from refold.families.common.gguf_keys import EXPERTS, SIGMOID
from refold.families.common.mixtures import LOCAL_OR_NUM_EXPERTS
from refold.families.lfm2 import DEFAULTS, GGUF, HF, LFM2, MIXER, layer_types
from refold.model.config import TIED
from refold.model.family import Family
from refold.model.mapping.config_map import computed, whole
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import dense_first, experts

_KEYS = {**GGUF.keys, **EXPERTS, "expert_gating_func": computed(SIGMOID)}
_KEYS |= {"leading_dense_block_count": whole("num_dense_layers", 0)}
_BIAS = Limit(lambda f: not f["use_expert_bias"], "needs an expert bias, and this model has none")
_GGUF = replace(GGUF, name="lfm2moe", keys=_KEYS, limits=(*GGUF.limits, _BIAS))
_MIXTURE = experts(selection_bias=True, scoring_func="sigmoid")

LFM2_MOE = Family(
    "lfm2_moe",
    "Lfm2MoeForCausalLM",
    decoder(MIXER, dense_first(_MIXTURE, "num_dense_layers")),
    defaults(DEFAULTS, hidden=2048, ff=7168, expert_ff=1792, experts=32, top_k=4)
    | {"num_dense_layers": 2, "use_expert_bias": True}
    | {"routed_scaling_factor": 1.0, "norm_topk_prob": True},
    (HF, _GGUF),
    biases=LFM2.biases,
    optional={"selection_bias": "use_expert_bias"},
    renamed={**LFM2.renamed, **LOCAL_OR_NUM_EXPERTS},
    aliases={"tie_embedding": TIED},
    derive=layer_types,
)

FAMILIES = [LFM2_MOE]
