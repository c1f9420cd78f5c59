"""Qwen3.5 with Qwen2-MoE's experts."""

from dataclasses import replace

from refold.families import qwen2_moe, qwen3_5
from refold.families.common import delta_net
from refold.families.common.defaults import defaults
from refold.families.common.hf import FUSED_EXPERTS, SPLIT_EXPERTS
from refold.families.common.mixtures import LOCAL_OR_NUM_EXPERTS
from refold.model.family import Family
from refold.model.parts.feed_forward import experts

HF = replace(
    qwen3_5.HF,
    rows={**qwen3_5.HF.rows, **qwen2_moe.HF_ROWS},
    experts={"fused": FUSED_EXPERTS, "split": SPLIT_EXPERTS},
    older=(delta_net.HALF_FUSED_EXPERTS,),
)
GGUF = replace(
    qwen3_5.GGUF,
    name="qwen35moe",
    rows={**qwen3_5.GGUF.rows, **qwen2_moe.GGUF_ROWS},
    keys={**qwen3_5.GGUF.keys, **qwen2_moe.GGUF_KEYS},
    older=(delta_net.TILED_AND_JOINED, *qwen2_moe.GGUF_OLDER),
)

QWEN3_5_MOE = Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    delta_net.tower((experts(norm_topk_prob=True), qwen2_moe.SHARED_EXPERT)),
    defaults(qwen3_5.QWEN3_5.defaults, without="intermediate_size", hidden=2048, layers=40)
    | defaults({}, kv_heads=2, experts=256, top_k=8, expert_ff=512)
    | {"shared_expert_intermediate_size": 512},
    (HF, replace(GGUF, keys={**GGUF.keys, "feed_forward_length": None})),
    biases=delta_net.BIASES,
    renamed=LOCAL_OR_NUM_EXPERTS,
    derive=qwen3_5.derived,
)

FAMILIES = [QWEN3_5_MOE]
