"""megatron-core's `HybridModel`, in which a mixer and an MLP are each a layer of their own.

Tables have the names of `GPTModel`. A layer that has both is a *pair* of layers here.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from refold.model.mapping.cuts import Cut
from refold.spellings.megatron.names import LAYER, PATTERN, join_sections, unique
from refold.tensors.tensor import Tensor, Tensors

RATIOS = "csa_compress_ratios"
_RATIOS = {"W": 0, "C": 4, "H": 128}  # the letters of compressed attention
_PAIRS = re.compile(r"(?:[G*DWCH][E-])+")
_FINAL_NORMS = ("decoder.final_layernorm.weight", "decoder.final_norm.weight")
_OF_THE_MLP = re.compile(r"\.(mlp|pre_mlp_layernorm|mlp_hyper_connection)\.")
_MTP_LAYER, _MTP_PAIR = (
    ".transformer_layer.",
    re.compile(r"(?<=\.transformer_layer\.)layers\.[01]\."),
)
# With hyper-connections, a wrapper holds each layer and its connection.
_IN_A_LAYER = re.compile(r"(.*layers\.(\d+)\.)(?:(?:self_attention|mlp)_(hyper_connection\.))?")
_WRAPPED = re.compile(r"(?<=layers\.)(\d+)\.(?:inner_layer\.|(hyper_connection\.))")
_ALPHA, _ALPHAS = "hyper_connection.alpha", ("_pre", "_post", "_res")
_MARK = {"is_hybrid_model": True}
_STAGE_SIZES = ("_pipeline_num_layers", "_pipeline_stage")
_NORM, _MLP_NORM = "input_layernorm.", "pre_mlp_layernorm."


def is_hybrid(stored: Tensors, args: Mapping[str, Any]) -> bool:
    return bool(args.get(PATTERN)) or _FINAL_NORMS[1] in stored


def has_pairs(stored: Tensors, args: Mapping[str, Any]) -> bool:
    """Return whether mixers and MLPs come in turn, as the two halves of a model's layers."""
    if args.get(PATTERN):
        rotates = args.get("position_embedding_type") != "none"
        return rotates and bool(_PAIRS.fullmatch(main_pattern(args[PATTERN])))
    return not any(".mixer." in name for name in stored)


def main_pattern(pattern: object) -> str:
    """Return a letter for each layer, without MTP layers and the bounds of stages."""
    return str(pattern).partition("/")[0].replace("|", "")


def to_hybrid(whole: Tensors, args: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """Return a table's tensors and arguments as `HybridModel` has them."""
    pairs = not args.get(PATTERN)  # which a family states itself if each layer is one mixer
    named = whole.items() if pairs else _with_own_mlp_norms(whole)
    renamed = ((_hybrid_name(name, pairs), tensor) for name, tensor in named)
    if args.get("enable_mhc_connections"):
        renamed = (one for each in renamed for one in _wrap(*each))
    return dict(renamed), args | (_split_arguments(args) if pairs else {}) | _MARK


def to_table_names(stored: Tensors, *, pairs: bool) -> Tensors:
    """Return `HybridModel`'s tensors under the names of the table."""
    joined = join_sections(stored, {_ALPHA: _ALPHAS})
    return unique((_table_name(name, pairs), tensor) for name, tensor in joined.items())


def _with_own_mlp_norms(whole: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors, with the one norm of a layer that is an MLP named as an MLP's."""
    layers = {
        name.partition(".mlp.")[0] for name in whole if LAYER.search(name) and ".mlp." in name
    }
    for name, tensor in whole.items():
        is_mlps = name.removesuffix(f".{_NORM}weight") in layers
        yield name.replace(_NORM, _MLP_NORM) if is_mlps else name, tensor


def _hybrid_name(name: str, pairs: bool) -> str:
    second = int(_OF_THE_MLP.search(name) is not None)
    if pairs:
        name = LAYER.sub(lambda layer: str(2 * int(layer[0]) + second), name)
    return name.replace(*_FINAL_NORMS).replace(_MTP_LAYER, f".mtp_model_layer.layers.{second}.")


def _wrap(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    name = _IN_A_LAYER.sub(lambda match: match[1] + (match[3] or "inner_layer."), name, 1)
    if name.endswith(_ALPHA):
        yield from zip(
            (name + end for end in _ALPHAS), Cut(0, (1, 1, 1)).split(tensor), strict=True
        )
    else:
        yield name, tensor


def _table_name(name: str, pairs: bool) -> str:
    def unwrap(match: re.Match[str]) -> str:
        half = "mlp" if int(match[1]) % 2 else "self_attention"
        return f"{match[1]}.{half}_{match[2]}" if match[2] else f"{match[1]}."

    name = _MTP_PAIR.sub("", _WRAPPED.sub(unwrap, name)).replace(_FINAL_NORMS[1], _FINAL_NORMS[0])
    if pairs:
        return LAYER.sub(lambda layer: str(int(layer[0]) // 2), name)
    return name.replace(_MLP_NORM, _NORM) if LAYER.search(name) else name


def _split_arguments(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that change when each layer becomes a pair."""
    layers, sparse = args["num_layers"], args.get("moe_layer_freq", 0)
    if ratios := args.get(RATIOS):
        mixers = [letter for n in ratios for letter, ratio in _RATIOS.items() if ratio == n]
    elif linear := args.get("linear_attention_freq"):
        mixers = ["G" if on else "*" for on in linear]
    else:
        mixers = ["D"] * layers
    kinds = zip(mixers, sparse if isinstance(sparse, list) else [sparse] * layers, strict=True)
    pattern = "".join(mixer + ("E" if on else "-") for mixer, on in kinds)
    mtp = (pattern[-2].replace("G", "*") + pattern[-1],) * (args.get("mtp_num_layers") or 0)
    lists = {
        "linear_attention_freq": [int(letter == "G") for letter in pattern],
        RATIOS: [_RATIOS.get(letter, 0) for letter in pattern],
    }
    return {
        "num_layers": len(pattern),
        **{key: 2 * args[key] for key in args if key.endswith(_STAGE_SIZES)},
        PATTERN: "/".join((pattern, *mtp)),
        **{key: value for key, value in lists.items() if args.get(key)},
        "moe_layer_freq": [int(letter == "E") for letter in pattern],
    }


def join_arguments(args: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `_split_arguments`."""
    pattern = main_pattern(args[PATTERN])
    return {
        "num_layers": len(pattern) // 2,
        PATTERN: None,
        "linear_attention_freq": [int(letter == "G") for letter in pattern[::2]],
        RATIOS: [_RATIOS.get(letter, 0) for letter in pattern[::2]],
        "moe_layer_freq": [int(letter == "E") for letter in pattern[1::2]],
    }
