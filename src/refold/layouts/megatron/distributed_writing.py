"""Whole tensors as a `torch_dist` checkpoint, which megatron-core loads at any parallel size."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from refold.containers.distcp_writer import Stack, write_distributed
from refold.containers.documents import json_file
from refold.containers.output import OutputFile
from refold.containers.torch_writer import write_torch
from refold.layouts.megatron.arguments import Arguments
from refold.layouts.megatron.finding import BACKEND, COMMON
from refold.spellings.megatron import names
from refold.tensors.tensor import Shape, Tensor, Tensors

NUMBERED = "non_homogeneous_layers"
_NO_STATE = (None,)  # what megatron-core saves for a module that has no FP8 history
_PATTERNS = ("moe_layer_freq", "linear_attention_freq")


def stacks_layers(args: Mapping[str, Any]) -> bool:
    """Return whether megatron-core asks for all layers under one name, as it does if they match."""
    return not args.get(NUMBERED) and all(args.get(key) in (None, 1) for key in _PATTERNS)


def stacked(whole: Tensors, args: Arguments) -> dict[str, Stack]:
    """Return the tensors under their keys. `whole` has the names of the table."""
    parts: dict[str, dict[Shape, Tensor]] = defaultdict(dict)
    counts: dict[str, Shape] = {}
    for name, tensor in names.in_sharded_state_dict(whole, args).items():
        key, index, counts[key] = _key(name, args)
        parts[key][index] = tensor
    return {key: Stack(counts[key], held) for key, held in parts.items()}


def empty_states(whole: Tensors, args: Arguments) -> dict[str, Any]:
    """Return the `_extra_state` records, which the loader asks for whatever they hold."""
    return dict.fromkeys(_state_keys(whole, args), _NO_STATE)


def _state_keys(whole: Tensors, args: Arguments) -> Iterator[str]:
    for module in names.modules_with_state(names.in_sharded_state_dict(whole, args), args):
        key, index, counts = _key(f"{module}._extra_state", args)
        place = (".".join(map(str, numbers)) for numbers in (index or (0,), counts or (1,)))
        yield f"{key}/shard_{'_'.join(place)}"


def _key(name: str, args: Arguments) -> tuple[str, Shape, Shape]:
    """Return the name less the numbers that become axes, those numbers, and the axes' lengths."""
    index: Shape = ()
    counts: Shape = ()
    if (layer := names.LAYER.search(name)) and stacks_layers(args):
        name = name[: layer.start()] + name[layer.end() + 1 :]
        index, counts = (int(layer[0]),), (args["num_layers"],)
    if expert := names.EXPERT.search(name):
        name = name.replace(f".local_experts.{expert[0]}.", ".experts.")
        index, counts = (*index, int(expert[0])), (*counts, args["num_moe_experts"])
    return name, index, counts


def step_files(
    step: str, values: Mapping[str, Any], common: Mapping[str, Any], file_size: int = 0
) -> list[OutputFile]:
    """Return the files of one saved step. `common` is what all ranks load alike."""
    return [
        *write_distributed(step, values, file_size),
        json_file(f"{step}/{BACKEND}", {"sharded_backend": "torch_dist"}),
        write_torch(f"{step}/{COMMON}", common),
    ]
