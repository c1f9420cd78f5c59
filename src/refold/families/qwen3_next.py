"""Qwen3-Next: the gated delta net's projections are fused for each key head."""

from refold.families import qwen2_moe
from refold.families.common import delta_net
from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.hf import LAYER, InHf
from refold.families.common.mixtures import LOCAL_OR_NUM_EXPERTS
from refold.model.family import Family
from refold.model.mapping.table import join, overlay, under
from refold.model.parts.feed_forward import dense_between, experts

_QKVZ = join("lin_q lin_k lin_v lin_gate", per="key_head")
_BA = join("lin_beta lin_alpha", per="key_head")
_FUSED = under(f"{LAYER}linear_attn.", {"in_proj_qkvz": _QKVZ, "in_proj_ba": _BA})
_HF_ROWS = overlay(delta_net.HF_ROWS, {**_FUSED, **qwen2_moe.HF_ROWS})
_GGUF = InGguf(
    "qwen3next",
    overlay(delta_net.gguf_rows(), {"blk.{layer}.ssm_ba": _BA, **qwen2_moe.GGUF_ROWS}),
    {**delta_net.GGUF_KEYS, **qwen2_moe.GGUF_KEYS},
    older=({"blk.{layer}.ssm_in": _QKVZ}, *qwen2_moe.GGUF_OLDER),
    limits=(delta_net.EQUAL_HEAD_SIZES,),
)

QWEN3_NEXT = Family(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    delta_net.tower(dense_between((experts(), qwen2_moe.SHARED_EXPERT))),
    defaults(vocab=151936, hidden=2048, ff=5632, layers=48, heads=16, kv_heads=2, context=32768)
    | defaults(delta_net.DEFAULTS, experts=512, top_k=10, expert_ff=512, norm_topk_prob=True)
    | {"shared_expert_intermediate_size": 512, "decoder_sparse_step": 1, "mlp_only_layers": []},
    (InHf(_HF_ROWS, prediction_prefix=delta_net.PREDICTION_PREFIX), _GGUF),
    biases=delta_net.BIASES,
    renamed=LOCAL_OR_NUM_EXPERTS,
    derive=delta_net.layer_types,
)

FAMILIES = [QWEN3_NEXT]
