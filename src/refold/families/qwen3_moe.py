"""Qwen3 with experts."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import EXPERTS
from refold.families.common.hf import ATTENTION_BIAS
from refold.families.common.mixtures import LOCAL_OR_NUM_EXPERTS
from refold.families.qwen2 import DEFAULTS
from refold.model.family import Family
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import dense_between, experts
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import windows_from

QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    decoder(ATTN_NORM, attention(qk_norm="shared"), MLP_NORM, dense_between(experts())),
    defaults(DEFAULTS, hidden=2048, ff=6144, layers=24, kv_heads=4, expert_ff=768, experts=128)
    | defaults({}, top_k=8, norm_topk_prob=False, decoder_sparse_step=1, mlp_only_layers=[]),
    (InGguf("qwen3moe", {}, EXPERTS, {"norm_topk_prob": True}, tolerated=("norm_topk_prob",)),),
    biases=ATTENTION_BIAS,
    renamed=LOCAL_OR_NUM_EXPERTS,
    derive=lambda facts: windows_from(facts, first=0),
)

FAMILIES = [QWEN3_MOE]
