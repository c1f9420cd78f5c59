"""RTP-LLM's tensor names and its rules for tensor parallelism."""

import re
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.model.family import Family, with_norm_offsets
from refold.model.mapping.ranks import Split
from refold.model.rows import Table, only, overlay
from refold.spellings import rtp_llm
from refold.tensors.tensor import Tensors

NAME = "rtp-llm"
EMBEDDING, LM_HEAD = "global.embedding", "global.lm_head"
FINAL_BIAS, SLOPES = "global.final_layernorm.beta", "global.linear_bias_slopes"
QKV, QK_NORM = "self_attention_weights.query_weight", "self_attention_weights.qk_layernorm.gamma"
W13 = "ffn_weights.intermediate_weight13"

KERNELS = only(rtp_llm.DECODER, ("q", "k", "v", "o", "gate", "up", "down"))

_KEY = re.compile(r"rank_([0-9]{1,6})_([0-9]{1,6})_[0-9]{1,6}\.(.+)")
_SPLIT = Split(roles={"embed": "hidden"}, repeat_groups=True)
WHOLE_VOCABULARY = replace(_SPLIT, roles={"embed": None, "head": None})  # an option in 2025


def table(family: Family, rows: Table, fuse_w13: bool) -> Table:
    return with_norm_offsets(overlay(rows, rtp_llm.FUSED_GATE_UP if fuse_w13 else {}), family)


def split(padded_head: bool) -> Split:
    return replace(_SPLIT, pad={"head": 8}) if padded_head else _SPLIT


def with_rank(tensors: Tensors, rank: int) -> Tensors:
    """Return tensors under their stored keys. A dense model's expert rank is its tensor rank."""
    return {f"rank_{rank:02d}_00_{rank:02d}.{name}": tensor for name, tensor in tensors.items()}


def parse_key(key: str) -> tuple[int, int, str]:
    """Return the tensor-parallel rank, the data-parallel rank and the name."""
    if not (found := _KEY.fullmatch(key)):
        raise RefoldError(f"{key:.200}: an RTP-LLM key starts with its ranks, as in rank_00_00_00.")
    return int(found[1]), int(found[2]), found[3]
