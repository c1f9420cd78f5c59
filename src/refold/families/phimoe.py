"""Phi-3.5-MoE: Mixtral with LayerNorms and the SparseMixer router. llama.cpp has neither."""

from refold.families.common.defaults import defaults
from refold.families.common.hf import ATTENTION_BIAS, FUSED_EXPERTS, MLP, InHf
from refold.families.mixtral import MIXTRAL, SPLIT_EXPERTS
from refold.model.family import Family
from refold.model.mapping.table import Table
from refold.model.part import Part
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import experts
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS, MLP_NORM

_NORMS = Part(facts=("rms_norm_eps",), code=LAYER_NORMS.code)
_EXPERTS: dict[str, Table] = {
    "split": SPLIT_EXPERTS,
    "fused": {**FUSED_EXPERTS, f"{MLP}router": "router"},
}

PHIMOE = Family(
    "phimoe",
    "PhimoeForCausalLM",
    decoder(ATTN_NORM, attention(), MLP_NORM, experts(scoring_func="sparsemixer"), norms=_NORMS),
    defaults(MIXTRAL.defaults, vocab=32064, ff=6400, experts=16, router_jitter_noise=0.01),
    (InHf(experts=_EXPERTS),),
    biases={**ATTENTION_BIAS, "attn_norm mlp_norm final_norm": True, "head": "lm_head_bias"},
)

FAMILIES = [PHIMOE]
