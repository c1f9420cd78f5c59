"""OLMoE: experts in every layer, and norms on q and k across all heads."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf
from refold.families.common.gguf_keys import EXPERT_COUNTS
from refold.families.common.hf import ATTENTION_BIAS
from refold.families.common.mixtures import NUM_EXPERTS, UNGROUPED_HEADS
from refold.model.family import Family
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import experts
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

_LIMITS = (HEADS_FILL_HIDDEN, UNGROUPED_HEADS)

OLMOE = Family(
    "olmoe",
    "OlmoeForCausalLM",
    decoder(ATTN_NORM, attention(qk_norm="all heads"), MLP_NORM, experts()),
    defaults(vocab=50304, hidden=2048, ff=2048, layers=16, heads=16, context=4096, experts=64)
    | defaults({}, top_k=8, rms_norm_eps=1e-5, norm_topk_prob=False, clip_qkv=None),
    (InGguf("olmoe", {}, EXPERT_COUNTS, biases="", head="required", limits=_LIMITS),),
    biases=ATTENTION_BIAS,
    renamed=NUM_EXPERTS,
)

FAMILIES = [OLMOE]
