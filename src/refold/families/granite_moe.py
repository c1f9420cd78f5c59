"""Granite with experts."""

from dataclasses import replace

from refold.families.common import multipliers
from refold.families.common.defaults import defaults
from refold.families.common.gguf_keys import EXPERT_COUNTS
from refold.families.common.hf import ATTENTION_BIAS, LAYER, InHf
from refold.families.granite import GRANITE
from refold.families.llama import GGUF
from refold.model.family import Family
from refold.model.mapping.config_map import whole
from refold.model.mapping.table import Table, join, stack, under
from refold.model.part import When
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import experts, shared_expert
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

SHARED, _SHARED_KEY = "shared_intermediate_size", "expert_shared_feed_forward_length"
_MOE = f"{LAYER}block_sparse_moe."
_GATE_UP, _DOWN = stack(join("expert_gate expert_up")), stack("expert_down")
_RELEASED: Table = {"router.layer": "router", "input_linear": _GATE_UP, "output_linear": _DOWN}
_IN_MEMORY: Table = {
    "router": "router",
    "experts.gate_up_proj{|}": _GATE_UP,
    "experts.down_proj{|}": _DOWN,
}
_SHARED_ROWS: Table = {
    "input_linear": join("shared_gate shared_up"),
    "output_linear": "shared_down",
}
HF = InHf(
    under(f"{LAYER}shared_mlp.", _SHARED_ROWS),
    {"fused": under(_MOE, _RELEASED)},
    older=(under(_MOE, _IN_MEMORY),),
)
MOE_KEYS = {**multipliers.GGUF_KEYS, **EXPERT_COUNTS, _SHARED_KEY: whole(SHARED, 0)}
MOE_GGUF = replace(GGUF, name="granitemoe", keys=MOE_KEYS)
EXPERTS, SHARED_EXPERT = experts(norm_topk_prob=True), When(SHARED, shared_expert(SHARED))

GRANITE_MOE = Family(
    "granitemoe",
    "GraniteMoeForCausalLM",
    decoder(ATTN_NORM, attention(), MLP_NORM, EXPERTS),
    defaults(GRANITE.defaults, experts=8, top_k=2),
    (HF, replace(MOE_GGUF, claims=lambda keys: not keys.get(_SHARED_KEY))),
    biases=ATTENTION_BIAS,
)

FAMILIES = [GRANITE_MOE]
