"""Which stored tensors Megatron cuts among tensor-parallel ranks, and how.

Megatron cuts tensors after fusing them, and with more ranks than key/value heads the cut runs
through a head. So the rules here go by stored names, and not by the axes of roles.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from refold.basics.errors import RefoldError
from refold.model.mapping.cuts import Cut

ROWS, COLUMNS, GATE_AND_UP = Cut(0), Cut(1), Cut(0, (1, 1))
NORM_ACROSS_HEADS = "qk_layernorm_across_heads"  # refold's own argument, as no trainer has one

# By the end of a name, less the number of a grouped expert. Every other tensor is replicated.
_CUTS = {
    "word_embeddings.weight": ROWS,
    "output_layer.weight": ROWS,
    "eh_proj.weight": ROWS,
    "linear_qkv.weight": ROWS,
    "linear_qkv.bias": ROWS,
    "core_attention.softmax_offset": ROWS,
    "linear_q_proj.weight": ROWS,
    "linear_q_up_proj.weight": ROWS,
    "linear_kv_up_proj.weight": ROWS,
    "linear_proj.weight": COLUMNS,
    "self_attention.A_log": ROWS,
    "self_attention.dt_bias": ROWS,
    "self_attention.out_proj.weight": COLUMNS,
    "linear_fc1.weight": GATE_AND_UP,
    "linear_fc1.bias": GATE_AND_UP,
    "linear_fc2.weight": COLUMNS,
}
# Transformer Engine's spec keeps these whole, and the local one cuts them. Their rows are the sum:
_LOW_RANK = {
    "linear_q_down_proj.weight": ("q_lora_rank",),
    "linear_kv_down_proj.weight": ("kv_lora_rank", "qk_pos_emb_head_dim"),
}
# The tensors of a delta net that have sections, which `torch_dist` stores apart under these names.
SECTIONS = {
    "self_attention.in_proj.weight": ("query", "key", "value", "z", "beta", "alpha"),
    "self_attention.conv1d.weight": ("query", "key", "value"),
}


def cut_of(name: str, args: Mapping[str, Any], ranks: int, rows: int | None = None) -> Cut | None:
    """Return how ranks share the tensor of this name, or None if each holds it whole.

    `rows` are those of a share that is being read.
    """
    last = name.rstrip("0123456789").split(".")
    endings = [".".join(last[-3:]), ".".join(last[-2:])]
    if sections := SECTIONS.get(endings[0]):
        return Cut(0, delta_net_sections(name, args)[: len(sections)])
    if sizes := _LOW_RANK.get(endings[1]):
        if rows is None:
            return ROWS if args.get("transformer_impl") == "local" else None
        return ROWS if rows * ranks == sum(_size(key, name, args) for key in sizes) else None
    if args.get(NORM_ACROSS_HEADS) and endings[1] in ("q_layernorm.weight", "k_layernorm.weight"):
        heads = "num_attention_heads" if endings[1][0] == "q" else "num_query_groups"
        return replace(ROWS, copies=max(1, ranks // _size(heads, name, args)))
    cut = _CUTS.get(endings[0]) or _CUTS.get(endings[1])
    return ROWS if cut == GATE_AND_UP and args.get("gated_linear_unit") is False else cut


def delta_net_sections(name: str, args: Mapping[str, Any]) -> tuple[int, ...]:
    heads = {kind: _size(f"linear_num_{kind}_heads", name, args) for kind in ("key", "value")}
    keys, values = (n * _size(f"linear_{kind}_head_dim", name, args) for kind, n in heads.items())
    return keys, keys, values, values, heads["value"], heads["value"]


def _size(key: str, name: str, args: Mapping[str, Any]) -> int:
    size = args.get(key)
    if type(size) is not int or size < 1:
        raise RefoldError(
            f"The saved arguments lack {key}, which says how ranks share {name:.200}."
        )
    return size
