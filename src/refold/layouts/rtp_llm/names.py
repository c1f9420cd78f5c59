"""RTP-LLM's tensor names and its rules for tensor parallelism."""

import re
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.model.family import Family
from refold.model.mapping.ranks import Split
from refold.model.mapping.table import Table, join, norms_plus, overlay, transposed
from refold.tensors.tensor import Tensors

NAME = "rtp-llm"
EMBEDDING, LM_HEAD = "global.embedding", "global.lm_head"
FINAL_BIAS, SLOPES = "global.final_layernorm.beta", "global.linear_bias_slopes"
QKV, QK_NORM = "self_attention_weights.query_weight", "self_attention_weights.qk_layernorm.gamma"
W13 = "ffn_weights.intermediate_weight13"

_NORMS: Table = {
    "layers.{layer}.pre_layernorm_weights.{gamma|beta}": "attn_norm",
    "layers.{layer}.self_attention_weights.q_layernorm.{gamma|beta}": "q_norm",
    "layers.{layer}.self_attention_weights.k_layernorm.{gamma|beta}": "k_norm",
    "layers.{layer}.post_layernorm_weights.{gamma|beta}": "mlp_norm",
    "global.final_layernorm.{gamma|beta}": "final_norm",
}
KERNELS: Table = {
    "layers.{layer}.self_attention_weights.query_weight.{kernel|bias}": transposed(join("q k v")),
    "layers.{layer}.self_attention_weights.attention_output_weight.{kernel|bias}": transposed("o"),
    "layers.{layer}.ffn_weights.intermediate_weight.{kernel|bias}": transposed("gate"),
    "layers.{layer}.ffn_weights.intermediate_weight3.{kernel|bias}": transposed("up"),
    "layers.{layer}.ffn_weights.intermediate_weight2.{kernel|bias}": transposed("down"),
}
_APART: Table = {"global.embedding{|}": "embed", "global.lm_head{|_b}": "head", **_NORMS, **KERNELS}
_FUSED_W13: Table = {
    "layers.{layer}.ffn_weights.intermediate_weight13.{kernel|bias}": transposed(join("gate up"))
}

_KEY = re.compile(r"rank_([0-9]{1,6})_([0-9]{1,6})_[0-9]{1,6}\.(.+)")
_SPLIT = Split(roles={"embed": "hidden"}, repeat_groups=True)
WHOLE_VOCABULARY = replace(_SPLIT, roles={"embed": None, "head": None})  # an option in 2025


def table(family: Family, own_rows: Table, fuse_w13: bool) -> Table:
    return norms_plus(overlay(overlay(_APART, _FUSED_W13 if fuse_w13 else {}), own_rows), family)


def split(padded_head: bool) -> Split:
    return replace(_SPLIT, pad={"head": 8}) if padded_head else _SPLIT


def with_rank(tensors: Tensors, rank: int) -> Tensors:
    """Under their stored keys. A dense model's expert-parallel rank is its tensor-parallel one."""
    return {f"rank_{rank:02d}_00_{rank:02d}.{name}": tensor for name, tensor in tensors.items()}


def parse_key(key: str) -> tuple[int, int, str]:
    """The tensor-parallel rank, the data-parallel rank and the name."""
    if not (found := _KEY.fullmatch(key)):
        raise RefoldError(f"{key:.200}: an RTP-LLM key starts with its ranks, as in rank_00_00_00.")
    return int(found[1]), int(found[2]), found[3]
