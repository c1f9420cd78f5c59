"""The table, and the other spellings of its names.

The table has Transformer Engine's names for norms and one module for each expert. Layers and
experts are numbered over the whole model, and tensors are whole: `parallel` cuts them among ranks.
"""

import re
from collections.abc import Iterable

from refold.errors import RefoldError
from refold.lazy import ops
from refold.lazy.tensor import Tensor, Tensors
from refold.mapping.table import Table, as_row, interleaved, join, plus
from refold.model.roles import NORM_ROLES

TABLE: Table = {
    "embedding.word_embeddings": "embed",
    "decoder.layers.{layer}.self_attention.linear_qkv.layer_norm_{weight|bias}": "attn_norm",
    "decoder.layers.{layer}.self_attention.linear_qkv": join("q k v", per="group"),
    "decoder.layers.{layer}.self_attention.q_layernorm": "q_norm",
    "decoder.layers.{layer}.self_attention.k_layernorm": "k_norm",
    "decoder.layers.{layer}.self_attention.core_attention.softmax_offset{|}": "sinks",
    "decoder.layers.{layer}.self_attention.linear_proj": "o",
    "decoder.layers.{layer}.mlp.linear_fc1.layer_norm_{weight|bias}": "mlp_norm",
    "decoder.layers.{layer}.mlp.linear_fc1": join("gate up"),
    "decoder.layers.{layer}.mlp.linear_fc2": "down",
    "decoder.layers.{layer}.mlp.router": "router",
    "decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc1": join(
        "expert_gate expert_up"
    ),
    "decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc2": "expert_down",
    "decoder.final_layernorm": "final_norm",
    "output_layer": "head",
}
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
LAYER = re.compile(r"(?<=^decoder\.layers\.)\d{1,6}(?=\.)")

# (the table's spelling, that of a norm which is a module of its own)
ATTENTION_NORM = (".self_attention.linear_qkv.layer_norm_", ".input_layernorm.")
MLP_NORM = (".mlp.linear_fc1.layer_norm_", ".pre_mlp_layernorm.")

_LOCAL_EXPERT = re.compile(r"\.local_experts\.(\d+)\.(linear_fc[12]\.(?:weight|bias))$")
_GROUPED_EXPERT = re.compile(r"(?<=\.experts)\.(linear_fc[12]\.(?:weight|bias))(\d+)$")
_PREFIX = re.compile(r"^(?:(?:model|module)\.)+")
_ROTARY_ROLES = {"q", "k", "q_norm", "k_norm"}


def table(*, rotary_interleaved: bool = False, zero_centered: bool = False) -> Table:
    """Two arguments of a run change how its weights are stored."""
    rows = {name: as_row(row) for name, row in TABLE.items()}
    for name, row in rows.items():
        if rotary_interleaved and _ROTARY_ROLES.intersection(row.roles):
            rows[name] = interleaved(rows[name])
        if zero_centered and NORM_ROLES.intersection(row.roles):
            rows[name] = plus(rows[name], -1.0)
    return rows


def unprefixed(name: str) -> str:
    """NeMo 1 starts names with `model.`, and NeMo 2 with `module.`."""
    return _PREFIX.sub("", name)


def is_megatron_name(name: str) -> bool:
    """OPT and other HF models have `decoder.layers` too, but never these modules in them."""
    name = unprefixed(name)
    if name.startswith("decoder.layers."):
        return ".self_attention.linear_" in name or ".linear_fc" in name
    return name.startswith("embedding.word_embeddings.")


def is_bookkeeping(name: str) -> bool:
    """Transformer Engine's FP8 history, which is empty in most runs."""
    return "._extra_state" in name


def grouped(name: str) -> str:
    """As Transformer Engine's grouped GEMM names an expert's tensor."""
    return _LOCAL_EXPERT.sub(r".\2\1", name)


def in_table_spelling(stored: Tensors) -> Tensors:
    tensors = unique((_respelled(name), tensor) for name, tensor in stored.items())
    # With `singleton_local_shards`, the gate and the up projection are two tensors.
    for name in [name[:-2] for name in tensors if name.endswith("_w")]:
        gate, up = tensors[f"{name}_w"], tensors.get(f"{name}_v")
        if up and up.shape == gate.shape and len(up.shape) in (1, 2) and name not in tensors:
            tensors[name] = ops.concat([tensors.pop(f"{name}_w"), tensors.pop(f"{name}_v")], 0)
    return tensors


def _respelled(name: str) -> str:
    for ours, theirs in (ATTENTION_NORM, MLP_NORM):
        name = name.replace(theirs, ours)
    name = name.replace(".experts.experts.", ".experts.local_experts.")
    return _GROUPED_EXPERT.sub(r".local_experts.\2.\1", name)


def unique(named: Iterable[tuple[str, Tensor]]) -> Tensors:
    tensors: Tensors = {}
    for name, tensor in named:
        if name in tensors:
            raise RefoldError(f"The checkpoint holds {name:.200} twice, in different spellings.")
        tensors[name] = tensor
    return tensors
