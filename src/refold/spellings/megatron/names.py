"""The names that layer specs and containers have in place of those in `rows`."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from refold.basics.errors import RefoldError
from refold.spellings.megatron.cuts import NORM_ACROSS_HEADS, ROWS, SECTIONS, cut_of
from refold.tensors.tensor import Tensor, Tensors

Arguments = Mapping[str, Any]
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
LAYER = re.compile(r"(?<=^decoder\.layers\.)\d{1,6}(?=\.)")
EXPERT = re.compile(r"(?<=\.local_experts\.)\d{1,6}(?=\.)|(?:(?<=\.weight)|(?<=\.bias))\d{1,6}$")
IMPLEMENTATION, ENGINE, GROUPED = "transformer_impl", "transformer_engine", "moe_grouped_gemm"

# A norm, and the linear layers into one of which Transformer Engine fuses it, if the layer has any.
_FUSED_NORMS = {
    "input_layernorm": ("self_attention.linear_qkv", "self_attention.in_proj"),
    "pre_mlp_layernorm": ("mlp.linear_fc1",),
    "self_attention.q_layernorm": ("self_attention.linear_q_up_proj",),
    "self_attention.kv_layernorm": ("self_attention.linear_kv_up_proj",),
}
_NORM_IN = {host: norm for norm, hosts in _FUSED_NORMS.items() for host in hosts}
_NORM = re.compile(rf"(?P<layer>.*\.)(?P<norm>{'|'.join(_FUSED_NORMS)})\.(?P<part>weight|bias)")
_FUSED_NORM = re.compile(rf"(?<=\.)({'|'.join(_NORM_IN)})\.layer_norm_")
_LINEAR = re.compile(r"linear_\w+|in_proj|out_proj|eh_proj")
_LOCAL_EXPERT = re.compile(r"\.local_experts\.(\d+)\.(linear_fc[12]\.(?:weight|bias))$")
_GROUPED_EXPERT = re.compile(r"(?<=\.experts)\.(linear_fc[12]\.(?:weight|bias))(\d+)$")
_PREFIX = re.compile(r"^(?:(?:model|module)\.)+")
_BORROWED = ".self_attention.linear_attn."  # slime's, which also keeps the norm before it there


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


def in_state_dict(whole: Tensors, args: Arguments) -> Tensors:
    """Return the table's tensors under the names that this run's modules give them."""
    if args.get(IMPLEMENTATION) != ENGINE:
        return whole
    fused = {_fused(name, whole): tensor for name, tensor in whole.items()}
    if not args.get(GROUPED):
        return fused
    return {_LOCAL_EXPERT.sub(r".\2\1", name): tensor for name, tensor in fused.items()}


def in_sharded_state_dict(whole: Tensors, args: Arguments) -> Tensors:
    """Return the table's tensors as `torch_dist` names them, before layers and experts stack.

    Except under latent attention, the local layer spec renames two norms as if they were fused.
    """
    if args.get(IMPLEMENTATION) == ENGINE:
        fused = ((_fused(name, whole), tensor) for name, tensor in whole.items())
        return dict(one for name, tensor in fused for one in _in_sections(name, tensor, args))
    if args.get("multi_latent_attention"):
        return whole
    return {_renamed_by_local_spec(name): tensor for name, tensor in whole.items()}


def _in_sections(name: str, tensor: Tensor, args: Arguments) -> Iterable[tuple[str, Tensor]]:
    sections = next((own for ending, own in SECTIONS.items() if name.endswith(ending)), None)
    cut = sections and cut_of(name, args, 1)
    if not (sections and cut):
        return [(name, tensor)]
    return zip((f"{name}.{section}" for section in sections), cut.split(tensor), strict=True)


def _fused(name: str, whole: Tensors) -> str:
    if match := _NORM.fullmatch(name):
        for host in _FUSED_NORMS[match["norm"]]:
            if f"{match['layer']}{host}.weight" in whole:
                return f"{match['layer']}{host}.layer_norm_{match['part']}"
        if match["norm"] == "input_layernorm" and f"{match['layer'][:-1]}{_BORROWED}A_log" in whole:
            return f"{match['layer']}self_attention.input_layernorm.{match['part']}"
    return name


def _renamed_by_local_spec(name: str) -> str:
    for norm in ("input_layernorm", "pre_mlp_layernorm"):
        name = name.replace(f".{norm}.", f".{_FUSED_NORMS[norm][0]}.layer_norm_")
    return name


def modules_with_state(stored: Collection[str], args: Arguments) -> Iterator[str]:
    """Yield the modules that have an `_extra_state`: linear ones, and Transformer Engine's."""
    engine = args.get(IMPLEMENTATION) == ENGINE
    for module in (name.partition(".weight")[0] for name in stored if ".weight" in name):
        parent, _, own = module.rpartition(".")
        if _BORROWED in module or module.endswith("self_attention.input_layernorm"):
            continue
        plain = args.get(NORM_ACROSS_HEADS) and own in ("q_layernorm", "k_layernorm")
        if _LINEAR.fullmatch(own) or (engine and own.endswith("norm") and not plain):
            yield module
        # Attention saves one with its sinks, and up to megatron-core 0.16 in an MTP layer.
        saves = args.get("softmax_type") == "learnable" or module.startswith("mtp.")
        if engine and own == "linear_proj" and saves:
            yield f"{parent}.core_attention"


def in_table_spelling(stored: Tensors) -> Tensors:
    tensors = unique((_respelled(name), tensor) for name, tensor in stored.items())
    # With `singleton_local_shards`, the gate and the up projection are two tensors.
    apart = {"": ("_w", "_v")} | {end: [f".{s}" for s in own] for end, own in SECTIONS.items()}
    for ending, suffixes in apart.items():
        for first in [name for name in tensors if name.endswith(ending + suffixes[0])]:
            name = first.removesuffix(suffixes[0])
            shapes = [tensors[name + s].shape if name + s in tensors else () for s in suffixes]
            if all(shapes) and len({shape[1:] for shape in shapes}) == 1 and name not in tensors:
                tensors[name] = ROWS.concat([tensors.pop(name + s) for s in suffixes])
    return tensors


def _respelled(name: str) -> str:
    name = _FUSED_NORM.sub(lambda match: f"{_NORM_IN[match[1]]}.", name)
    name = name.replace(".self_attention.input_layernorm.", ".input_layernorm.")
    name = name.replace(".mtp_model_layer.", ".transformer_layer.")
    name = name.replace(".experts.experts.", ".experts.local_experts.")
    return _GROUPED_EXPERT.sub(r".local_experts.\2.\1", name)


def unique(named: Iterable[tuple[str, Tensor]]) -> Tensors:
    tensors: Tensors = {}
    for name, tensor in named:
        if name in tensors:
            raise RefoldError(f"The checkpoint holds {name:.200} twice, in different spellings.")
        tensors[name] = tensor
    return tensors
