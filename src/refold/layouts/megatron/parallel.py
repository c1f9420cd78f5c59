"""Which stored tensors Megatron cuts among tensor-parallel ranks, and how.

Megatron cuts tensors after fusing them, and with more ranks than key/value heads the cut runs
through a head. So the rules here go by stored names, and not by the axes of roles.
"""

from refold.layouts.megatron.arguments import Arguments
from refold.mapping.cuts import Cut

ROWS, COLUMNS, GATE_AND_UP = Cut(0), Cut(1), Cut(0, (1, 1))

# By the end of a name, less the number of a grouped expert. Every other tensor is replicated.
_CUTS = {
    "word_embeddings.weight": ROWS,
    "output_layer.weight": ROWS,
    "linear_qkv.weight": ROWS,
    "linear_qkv.bias": ROWS,
    "core_attention.softmax_offset": ROWS,
    "linear_proj.weight": COLUMNS,
    "linear_fc1.weight": GATE_AND_UP,
    "linear_fc1.bias": GATE_AND_UP,
    "linear_fc2.weight": COLUMNS,
}


def cut_of(name: str, args: Arguments) -> Cut | None:
    """Return how ranks share the tensor of this name, or None if each holds it whole."""
    cut = _CUTS.get(".".join(name.rstrip("0123456789").split(".")[-2:]))
    return ROWS if cut == GATE_AND_UP and args.get("gated_linear_unit") is False else cut
