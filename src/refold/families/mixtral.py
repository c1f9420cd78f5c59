"""Mixtral: Mistral with experts in place of the MLP."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import PAIRS, InGguf
from refold.families.common.gguf_keys import EXPERT_COUNTS
from refold.families.common.hf import FUSED_EXPERTS, InHf
from refold.families.llama import GGUF
from refold.families.mistral import MISTRAL
from refold.model.family import Family
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import experts
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

SPLIT_EXPERTS = {
    "model.layers.{layer}.block_sparse_moe.gate": "router",
    "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1": "expert_gate",
    "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3": "expert_up",
    "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2": "expert_down",
}
_UNSTACKED = {
    "blk.{layer}.ffn_gate.{expert}": "expert_gate",
    "blk.{layer}.ffn_up.{expert}": "expert_up",
    "blk.{layer}.ffn_down.{expert}": "expert_down",
}
_DEFAULTS = defaults(MISTRAL.defaults, rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None)

MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    decoder(ATTN_NORM, attention(), MLP_NORM, experts(norm_topk_prob=True)),
    defaults(_DEFAULTS, experts=8, top_k=2),
    (
        InHf(experts={"split": SPLIT_EXPERTS, "fused": FUSED_EXPERTS}),
        InGguf("llama", PAIRS, EXPERT_COUNTS, older=(_UNSTACKED,), rope_factors=GGUF.rope_factors),
    ),
    renamed={"max_position_embeddings": "max_position_embeddings", **MISTRAL.aliases},
)

FAMILIES = [MIXTRAL]
