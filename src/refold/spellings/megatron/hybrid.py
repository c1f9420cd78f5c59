"""megatron-core's `HybridModel`, in which a layer's mixer and its MLP are two layers.

Megatron-Bridge builds Qwen3.5 so. Only numbers and one name differ from `GPTModel`.
"""

import re
from collections.abc import Mapping
from typing import Any

from refold.spellings.megatron.names import LAYER, unique
from refold.tensors.tensor import Tensors

PATTERN = "hybrid_layer_pattern"
_FINAL_NORMS = ("decoder.final_layernorm.weight", "decoder.final_norm.weight")
_PAIRS = re.compile(r"(?:[G*][E-])+")
_OF_THE_MLP = re.compile(r"\.(mlp|pre_mlp_layernorm)\.")
_MTP_LAYER, _INNER = ".transformer_layer.", re.compile(r"(?<=\.transformer_layer\.)layers\.[01]\.")


def is_hybrid(stored: Tensors, args: Mapping[str, Any]) -> bool:
    if args.get(PATTERN):
        return bool(arguments_together(args))
    return _FINAL_NORMS[1] in stored and any(n.endswith(".self_attention.A_log") for n in stored)


def apart(whole: Tensors) -> Tensors:
    """Return `GPTModel`'s tensors under `HybridModel`'s names."""
    return {_apart(name): tensor for name, tensor in whole.items()}


def together(stored: Tensors) -> Tensors:
    """The inverse of `apart`."""
    return unique((_together(name), tensor) for name, tensor in stored.items())


def _apart(name: str) -> str:
    second = int(_OF_THE_MLP.search(name) is not None)
    name = LAYER.sub(lambda layer: str(2 * int(layer[0]) + second), name)
    return name.replace(*_FINAL_NORMS).replace(_MTP_LAYER, f".mtp_model_layer.layers.{second}.")


def _together(name: str) -> str:
    name = LAYER.sub(lambda layer: str(int(layer[0]) // 2), _INNER.sub("", name))
    return name.replace(_FINAL_NORMS[1], _FINAL_NORMS[0])


def arguments_apart(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that differ for `HybridModel`."""
    sparse, layers = args.get("moe_layer_freq", 0), args["num_layers"]
    kinds = zip(
        args["linear_attention_freq"],
        sparse if isinstance(sparse, list) else [sparse] * layers,
        strict=True,
    )
    pattern = "".join(("G" if linear else "*") + ("E" if on else "-") for linear, on in kinds)
    mtp_pattern = f"/*{pattern[-1]}" * (args.get("mtp_num_layers") or 0)
    return {
        "num_layers": len(pattern),
        PATTERN: pattern + mtp_pattern,
        "linear_attention_freq": [int(kind == "G") for kind in pattern],
        "moe_layer_freq": [int(kind == "E") for kind in pattern],
    }


def arguments_together(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return those that differ for `GPTModel`, if the pattern is of mixers and MLPs in turn."""
    pattern = str(args.get(PATTERN)).partition("/")[0].replace("|", "")
    if not _PAIRS.fullmatch(pattern):
        return {}
    return {
        "num_layers": len(pattern) // 2,
        PATTERN: None,
        "linear_attention_freq": [int(kind == "G") for kind in pattern[::2]],
        "moe_layer_freq": [int(kind == "E") for kind in pattern[1::2]],
    }
