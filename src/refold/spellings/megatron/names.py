"""The names that layer specs and containers have in place of those in `rows`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from refold.basics.errors import RefoldError
from refold.spellings.megatron.cuts import (
    LABELS,
    LANGUAGE,
    NORM_ACROSS_HEADS,
    OWN_MODULES,
    ROWS,
    SECTIONS,
    cut_of,
    sections_of,
)
from refold.tensors.tensor import Tensor, Tensors

Arguments = Mapping[str, Any]
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
LAYER = re.compile(r"(?<=^decoder\.layers\.)\d{1,6}(?=\.)")
EXPERT = re.compile(r"(?<=\.local_experts\.)\d{1,6}(?=\.)|(?:(?<=\.weight)|(?<=\.bias))\d{1,6}$")
PATTERN = "hybrid_layer_pattern"  # the argument that `HybridModel` has
IMPLEMENTATION, ENGINE, GROUPED = "transformer_impl", "transformer_engine", "moe_grouped_gemm"

# A norm, and the linear layers into one of which Transformer Engine fuses it, if the layer has any.
_FUSED_NORMS = {
    "input_layernorm": ("self_attention.linear_qkv", "self_attention.in_proj", "mixer.in_proj"),
    "pre_mlp_layernorm": ("mlp.linear_fc1",),
    "self_attention.q_layernorm": ("self_attention.linear_q_up_proj",),
    "self_attention.kv_layernorm": ("self_attention.linear_kv_up_proj",),
}
_NORM_IN = {host: norm for norm, hosts in _FUSED_NORMS.items() for host in hosts}
_NORM = re.compile(rf"(?P<layer>.*\.)(?P<norm>{'|'.join(_FUSED_NORMS)})\.(?P<part>weight|bias)")
_FUSED_NORM = re.compile(rf"(?<=\.)({'|'.join(_NORM_IN)})\.layer_norm_")
_LINEAR = re.compile(
    r"linear_\w+|(?:in|out|eh|fc[12]_latent|per_layer_model)_proj|proj|wq_b|wk|weights_proj"
)
# Norms that are plain torch modules under any layer spec.
_PLAIN_NORMS = (
    *(".mixer.norm", ".self_attention.input_layernorm", ".post_ffn_layernorm"),
    *(".pre_shared_expert_layernorm", ".post_shared_expert_layernorm", ".post_moe_layernorm"),
)
_MTP_MODULE = (".transformer_layer.", ".mtp_model_layer.")  # up to megatron-core 0.16, and since
_LOCAL_EXPERT = re.compile(r"\.local_experts\.(\d+)\.(linear_fc[12]\.(?:weight|bias))$")
_GROUPED_EXPERT = re.compile(r"(?<=\.experts)\.(linear_fc[12]\.(?:weight|bias))(\d+)$")
_PREFIX = re.compile(r"^(?:(?:model|module)\.)*(?:language_model\.(?!encoder\.))?")
WRAPPED = "language_model."  # in a multimodal model
_BORROWED = ".self_attention.linear_attn."  # slime's, which also keeps the norm before it there


def strip_prefixes(name: str) -> str:
    """Return a name without NeMo 1's `model.`, NeMo 2's `module.`, and `language_model.`."""
    return _PREFIX.sub("", name)


def wrap(name: str) -> str:
    """Return the name that a tensor has in a multimodal model."""
    return WRAPPED + name if name.startswith(LANGUAGE) else name


def is_megatron_name(name: str) -> bool:
    """OPT and other HF models have `decoder.layers` too, but never these modules in them."""
    name = strip_prefixes(name)
    if name.startswith("decoder.layers."):
        return bool(
            re.search(r"\.(self_attention\w*\.linear_|linear_fc|mixer\.\w+\.adapter\.)", name)
        )
    return name.startswith("embedding.word_embeddings.")


def is_bookkeeping(name: str) -> bool:
    """Transformer Engine's FP8 history, which is empty in most runs."""
    return "._extra_state" in name


def in_state_dict(whole: Tensors, args: Arguments) -> Tensors:
    """Return the table's tensors under the names that this run's modules give them."""
    named = _with_fused_norms(whole) if args.get(IMPLEMENTATION) == ENGINE else whole.items()
    renamed = {}
    for name, tensor in named:
        own = name.replace(*_MTP_MODULE).replace(".mixer.conv1d.", ".mixer.conv1d_")
        renamed[_LOCAL_EXPERT.sub(r".\2\1", own) if args.get(GROUPED) else own] = tensor
    return renamed


def in_sharded_state_dict(whole: Tensors, args: Arguments) -> Iterable[tuple[str, Tensor]]:
    """Yield the table's tensors as `torch_dist` names them, before layers and experts stack.

    megatron-core's local spec for plain attention renames two norms as if they were fused.
    """
    if args.get(IMPLEMENTATION) == ENGINE:
        return (one for each in _with_fused_norms(whole) for one in _in_sections(*each, args))
    if args.get("multi_latent_attention") or args.get("post_mlp_layernorm"):
        return whole.items()
    return ((_renamed_by_local_spec(name), tensor) for name, tensor in whole.items())


def _in_sections(name: str, tensor: Tensor, args: Arguments) -> Iterable[tuple[str, Tensor]]:
    sections = sections_of(name)
    cut = sections and cut_of(name, args, 1)
    if not (sections and cut):
        return [(name, tensor)]
    return zip((f"{name}.{section}" for section in sections), cut.split(tensor), strict=True)


def _with_fused_norms(whole: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors, with each norm that Transformer Engine fuses under its host's name.

    megatron-core's sparse attention needs the normed low ranks, so it keeps those norms apart.
    """
    sparse = any(".core_attention.indexer." in name or ".linear_kv_proj." in name for name in whole)
    for name, tensor in whole.items():
        match = _NORM.fullmatch(name) if "layernorm" in name else None
        apart = sparse and match and match["norm"].startswith("self_attention.")
        yield _fused_name(match, whole) if match and not apart else name, tensor


def _fused_name(norm: re.Match[str], whole: Tensors) -> str:
    layer, part = norm["layer"], norm["part"]
    for host in _FUSED_NORMS[norm["norm"]]:
        if f"{layer}{host}.weight" in whole:
            return f"{layer}{host}.layer_norm_{part}"
    if norm["norm"] == "input_layernorm" and f"{layer[:-1]}{_BORROWED}A_log" in whole:
        return f"{layer}self_attention.input_layernorm.{part}"
    return norm[0]


def _renamed_by_local_spec(name: str) -> str:
    for norm in ("input_layernorm", "pre_mlp_layernorm"):
        name = name.replace(f".{norm}.", f".{_FUSED_NORMS[norm][0]}.layer_norm_")
    return name


def modules_with_state(stored: Iterable[str], args: Arguments) -> Iterator[str]:
    """Yield the modules that have an `_extra_state`: linear ones, and Transformer Engine's."""
    engine, is_gpt = args.get(IMPLEMENTATION) == ENGINE, not args.get(PATTERN)
    held = dict.fromkeys(name for name in stored if name.startswith(OWN_MODULES))
    for name in held:
        module, weighted, _ = name.rpartition(".weight")
        parent, _, own = module.rpartition(".")
        if not weighted or _BORROWED in module or module.endswith(_PLAIN_NORMS):
            continue
        plain = args.get(NORM_ACROSS_HEADS) and own in ("q_layernorm", "k_layernorm")
        # A trainer's own layers of local modules still end in Transformer Engine's norm.
        fused = engine or (module == "decoder.final_layernorm" and args.get("post_mlp_layernorm"))
        if _LINEAR.fullmatch(own) or (fused and own.endswith("norm") and not plain):
            yield module
        # Attention saves one with its sinks, and up to megatron-core 0.16 in an MTP layer.
        is_old_mtp = is_gpt and module.startswith("mtp.") and not args.get("dsa_indexer_topk")
        has_sinks = f"{parent}.core_attention.softmax_offset" in held
        if engine and own == "linear_proj" and (has_sinks or is_old_mtp):
            yield f"{parent}.core_attention"
        if name == EMBEDDING and not is_gpt and not args.get(LABELS):  # also where it is tied
            yield "output_layer"


def in_table_spelling(stored: Tensors) -> Tensors:
    """Return a run's tensors under the names of the table, whichever modules saved them."""
    tensors = unique((_respell(name), tensor) for name, tensor in stored.items())
    # With `singleton_local_shards`, the gate and the up projection are two tensors.
    apart = {"": ["_w", "_v"]} | {end: [f".{s}" for s in own] for end, own in SECTIONS.items()}
    return join_sections(tensors, apart)


def join_sections(stored: Tensors, sections: Mapping[str, Sequence[str]]) -> Tensors:
    """Join the tensors that have one name but for these suffixes, given by the end of the name."""
    tensors = dict(stored)
    for ending, suffixes in sections.items():
        for first in [name for name in tensors if name.endswith(ending + suffixes[0])]:
            name = first.removesuffix(suffixes[0])
            shapes = [tensors[name + s].shape if name + s in tensors else () for s in suffixes]
            if all(shapes) and len({shape[1:] for shape in shapes}) == 1 and name not in tensors:
                tensors[name] = ROWS.concat([tensors.pop(name + s) for s in suffixes])
    return tensors


def _respell(name: str) -> str:
    name = _FUSED_NORM.sub(lambda match: f"{_NORM_IN[match[1]]}.", name)
    name = name.replace(".self_attention.input_layernorm.", ".input_layernorm.")
    name = name.replace(_MTP_MODULE[1], _MTP_MODULE[0]).replace(".mixer.conv1d_", ".mixer.conv1d.")
    name = name.replace(".experts.experts.", ".experts.local_experts.")
    return _GROUPED_EXPERT.sub(r".local_experts.\2.\1", name)


def unique(named: Iterable[tuple[str, Tensor]]) -> Tensors:
    tensors: Tensors = {}
    for name, tensor in named:
        if name in tensors:
            raise RefoldError(f"The checkpoint holds {name:.200} twice, in different spellings.")
        tensors[name] = tensor
    return tensors
