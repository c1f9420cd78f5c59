"""Qwen3.5, dense and with experts. llama.cpp holds its value heads in another order."""

from dataclasses import replace

from refold.families import qwen2_moe
from refold.families.common import delta_net
from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import rope_sections
from refold.families.common.hf import FUSED_EXPERTS, LAYER, SPLIT_EXPERTS, InHf
from refold.families.qwen import NUM_EXPERTS
from refold.mapping.table import Row, Table, join, order
from refold.model.config import Config
from refold.model.family import Family
from refold.model.parts.feed_forward import experts, mlp


def tiled(row: Row | str) -> Row:
    """llama.cpp repeats the whole run of key heads, where transformers repeats each in place."""
    return order(row, "repeat key_head")


def derived(facts: Config) -> Config:
    scaling = {"mrope_section": [11, 11, 10], **(facts["rope_scaling"] or {})}
    return delta_net.layer_types(facts) | {"rope_scaling": scaling}


JOINED: Table = {
    "blk.{layer}.attn_qkv_gate": tiled(join("lin_q lin_k lin_v lin_gate")),
    "blk.{layer}.ssm_beta_alpha": tiled(join("lin_beta lin_alpha")),
}
_HF = InHf(delta_net.HF_ROWS, prediction_prefix=delta_net.PREDICTION_PREFIX)
GGUF = InGguf(
    "qwen35",
    delta_net.gguf_rows(tiled),
    {**delta_net.GGUF_KEYS, "rope.dimension_sections": rope_sections(interleaved=True)},
    older=(JOINED,),
    limits=(delta_net.EQUAL_HEAD_SIZES,),
)
# The first releases fuse the experts of every layer but the prediction layer.
_HALF_FUSED = {**FUSED_EXPERTS} | {
    name.replace(LAYER, delta_net.PREDICTION_PREFIX): row for name, row in SPLIT_EXPERTS.items()
}
MOE_HF = replace(
    _HF,
    rows={**_HF.rows, **qwen2_moe.HF_ROWS},
    experts={"fused": FUSED_EXPERTS, "split": SPLIT_EXPERTS},
    older=(_HALF_FUSED,),
)
MOE_GGUF = replace(
    GGUF,
    name="qwen35moe",
    rows={**GGUF.rows, **qwen2_moe.GGUF_ROWS},
    keys={**GGUF.keys, **qwen2_moe.GGUF_KEYS},
    older=(JOINED, *qwen2_moe.GGUF_OLDER),
)

QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    delta_net.tower(mlp()),
    defaults(vocab=248320, ff=12288, heads=16, kv_heads=4, context=32768, **delta_net.DEFAULTS),
    (_HF, GGUF),
    biases=delta_net.BIASES,
    derive=derived,
)
QWEN3_5_MOE = Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    delta_net.tower((experts(norm_topk_prob=True), qwen2_moe.SHARED_EXPERT)),
    defaults(QWEN3_5.defaults, without="intermediate_size", hidden=2048, layers=40, kv_heads=2)
    | defaults({}, experts=256, top_k=8, expert_ff=512, shared_expert_intermediate_size=512),
    (MOE_HF, replace(MOE_GGUF, keys={**MOE_GGUF.keys, "feed_forward_length": None})),
    biases=delta_net.BIASES,
    renamed=NUM_EXPERTS,
    derive=derived,
)

FAMILIES = [QWEN3_5, QWEN3_5_MOE]
