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
LABELS = "num_labels"  # of a value head, which takes the place of the language head

# The starts of the names of a language model, of the towers that Megatron-Bridge builds of
# megatron-core's modules, and of all such modules. Any other is a module of transformers.
LANGUAGE = ("embedding.", "decoder.", "mtp.", "output_layer.", "per_layer_")
BUILT_TOWERS = ("vision_model.decoder.", "multi_modal_projector.proj.")
OWN_MODULES = (
    *(*LANGUAGE, *BUILT_TOWERS),
    *("vision_model.merger.", "multi_modal_projector.mm_soft_embed_norm."),
)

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
    **{f"mixer.{name}": ROWS for name in ("A_log", "D", "dt_bias", "norm.weight")},
    "mixer.out_proj.weight": COLUMNS,
    "per_layer_embedding.weight": ROWS,
    "per_layer_model_proj.weight": ROWS,
    "multi_modal_projector.proj.weight": ROWS,
    "linear_fc1.weight": GATE_AND_UP,
    "linear_fc1.bias": GATE_AND_UP,
    "linear_fc2.weight": COLUMNS,
}
# Transformer Engine's spec keeps these whole, and the local one cuts them. Their rows are the sum:
_LOW_RANK = {
    "linear_q_down_proj.weight": ("q_lora_rank",),
    "linear_kv_down_proj.weight": ("kv_lora_rank", "qk_pos_emb_head_dim"),
}
# A recurrent layer's tensors that have sections, which `torch_dist` stores under these names.
SECTIONS = {
    "self_attention.in_proj.weight": ("query", "key", "value", "z", "beta", "alpha"),
    "self_attention.conv1d.weight": ("query", "key", "value"),
    "mixer.in_proj.weight": ("z", "x", "B", "C", "dt"),
    "mixer.in_proj.adapter.linear_out.weight": ("z", "x", "B", "C", "dt"),
    "mixer.conv1d.weight": ("x", "B", "C"),
    "mixer.conv1d.bias": ("x", "B", "C"),
}


def cut_of(name: str, args: Mapping[str, Any], ranks: int, rows: int | None = None) -> Cut | None:
    """Return how ranks share the tensor of this name, or None if each holds it whole.

    `rows` are those of a share that is being read.
    """
    if not name.startswith(OWN_MODULES):
        return None
    last = name.rstrip("0123456789").split(".")
    endings = [".".join(last[-3:]), ".".join(last[-2:])]
    if sections := sections_of(name):
        sizes = _mamba_sizes(name, args) if "x" in sections else _delta_net_sizes(name, args)
        return Cut(0, tuple(sizes[section] for section in sections))
    if args.get(LABELS) and name.startswith("output_layer."):
        return None
    if summands := _LOW_RANK.get(endings[1]):
        if rows is None:
            return ROWS if args.get("transformer_impl") == "local" else None
        return ROWS if rows * ranks == sum(_size(key, name, args) for key in summands) else None
    if args.get(NORM_ACROSS_HEADS) and endings[1] in ("q_layernorm.weight", "k_layernorm.weight"):
        heads = "num_attention_heads" if endings[1][0] == "q" else "num_query_groups"
        return replace(ROWS, copies=max(1, ranks // _size(heads, name, args)))
    cut = _CUTS.get(endings[0]) or _CUTS.get(endings[1])
    is_gated = args.get("gated_linear_unit") is not False and name.startswith(LANGUAGE)
    return ROWS if cut == GATE_AND_UP and not is_gated else cut


def sections_of(name: str) -> tuple[str, ...]:
    """Return the names of a tensor's sections; none if it is of one piece."""
    plain = name.replace(".conv1d_", ".conv1d.")
    return next((own for ending, own in SECTIONS.items() if plain.endswith(ending)), ())


def _delta_net_sizes(name: str, args: Mapping[str, Any]) -> dict[str, int]:
    heads = {kind: _size(f"linear_num_{kind}_heads", name, args) for kind in ("key", "value")}
    keys, values = (n * _size(f"linear_{kind}_head_dim", name, args) for kind, n in heads.items())
    by_head = dict.fromkeys(("beta", "alpha"), heads["value"])
    return {"query": keys, "key": keys, "value": values, "z": values, **by_head}


def _mamba_sizes(name: str, args: Mapping[str, Any]) -> dict[str, int]:
    size = _size("mamba_head_dim", name, args)
    heads = args.get("mamba_num_heads") and _size("mamba_num_heads", name, args)
    heads = heads or 2 * _size("hidden_size", name, args) // size
    states = _size("mamba_num_groups", name, args) * _size("mamba_state_dim", name, args)
    return {"z": heads * size, "x": heads * size, "B": states, "C": states, "dt": heads}


def _size(key: str, name: str, args: Mapping[str, Any]) -> int:
    size = args.get(key)
    if type(size) is not int or size < 1:
        raise RefoldError(
            f"The saved arguments lack {key}, which says how ranks share {name:.200}."
        )
    return size
