"""MiniMax-M2: experts in every layer, partial rotary, and norms on q and k across all heads."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import EXPERT_COUNTS, SIGMOID
from refold.families.common.hf import FUSED_EXPERTS, LAYER, InHf
from refold.families.mixtral import SPLIT_EXPERTS
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import computed
from refold.model.mapping.table import Table
from refold.model.part import Part
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import SIGMOID_EXPERTS
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

_FRACTION, _BIAS = "partial_rotary_factor", "e_score_correction_bias{|}"
_EXPERTS: dict[str, Table] = {
    "split": {**SPLIT_EXPERTS, f"{LAYER}block_sparse_moe.{_BIAS}": "selection_bias"},
    "fused": {**FUSED_EXPERTS, f"{LAYER}mlp.{_BIAS}": "selection_bias"},
}
_KEYS = {
    **EXPERT_COUNTS,
    "expert_feed_forward_length": computed(lambda facts: facts["intermediate_size"]),
    "expert_gating_func": computed(SIGMOID),
}
# Its remote code, and vLLM, read the size.
_IMPLIED = {"rotary_dim": lambda facts: int(facts["head_dim"] * facts[_FRACTION])}
_MIXTURE = (SIGMOID_EXPERTS, Part(code={"norm_topk_prob": True}))


def _rotated(facts: Config) -> Config:
    size = facts["head_dim"]
    return {_FRACTION: facts[_FRACTION] or (facts.get("rotary_dim") or size) / size}


MINIMAX_M2 = Family(
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    decoder(ATTN_NORM, attention(qk_norm="all heads"), MLP_NORM, _MIXTURE),
    defaults(vocab=200064, hidden=3072, ff=1536, layers=62, heads=48, kv_heads=8, head_dim=128)
    | defaults({_FRACTION: None}, context=196608, experts=256, top_k=8, rope_theta=5e6),
    (InHf(experts=_EXPERTS), InGguf("minimax-m2", {}, _KEYS, _IMPLIED, head="required")),
    derive=_rotated,
)

FAMILIES = [MINIMAX_M2]
