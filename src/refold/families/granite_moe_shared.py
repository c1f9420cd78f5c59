"""Granite with experts, and a shared one."""

from dataclasses import replace

from refold.families.common.hf import ATTENTION_BIAS
from refold.families.granite_moe import EXPERTS, GRANITE_MOE, HF, MOE_GGUF, SHARED, SHARED_EXPERT
from refold.model.family import Family
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

GRANITE_MOE_SHARED = Family(
    "granitemoeshared",
    "GraniteMoeSharedForCausalLM",
    decoder(ATTN_NORM, attention(), MLP_NORM, EXPERTS, SHARED_EXPERT),
    {**GRANITE_MOE.defaults, SHARED: 0},
    (HF, replace(MOE_GGUF, name="granitemoe")),
    biases=ATTENTION_BIAS,
)

FAMILIES = [GRANITE_MOE_SHARED]
