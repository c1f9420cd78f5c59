"""Whole tensors as a `torch_dist` checkpoint, which megatron-core loads at any parallel size."""

import re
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
from refold.spellings.megatron.keys import STACKS_BY_KIND
from refold.tensors.tensor import Shape, Tensor, Tensors

NUMBERED = "non_homogeneous_layers"
NO_STATE = (None,)  # what megatron-core saves for a module that has no FP8 history
_IN_A_TOWER = re.compile(r"(vision_model\.decoder\.\w+\.)(\d+)\.")
_PATTERNS = ("moe_layer_freq", "linear_attention_freq")


def stacks_layers(args: Mapping[str, Any]) -> bool:
    """Return whether megatron-core asks for all layers under one name, as it does if they match."""
    numbered = any(map(args.get, (NUMBERED, names.PATTERN, "hetereogenous_dist_checkpoint")))
    return not numbered and all(args.get(key) in (None, 1) for key in _PATTERNS)


def stack_up(whole: Tensors, args: Arguments) -> dict[str, Stack]:
    """Return the tensors under their keys. `whole` has the names of the table."""
    parts: dict[str, dict[Shape, Tensor]] = defaultdict(dict)
    counts: dict[str, Shape] = {}
    depths = _count_tower_layers(whole)
    for name, tensor in names.in_sharded_state_dict(whole, args):
        key, index, counts[key] = _place(name, args, depths)
        parts[key][index] = tensor
    return {key: Stack(counts[key], held) for key, held in parts.items()}


def list_states(whole: Tensors, args: Arguments) -> Iterator[str]:
    """Yield the keys of the `_extra_state` records, which the loader asks for even if empty."""
    stored = (name for name, _ in names.in_sharded_state_dict(whole, args))
    depths = _count_tower_layers(whole)
    for module in names.modules_with_state(stored, args):
        key, index, counts = _place(f"{module}._extra_state", args, depths)
        place = (".".join(map(str, numbers)) for numbers in (index or (0,), counts or (1,)))
        yield f"{key}/shard_{'_'.join(place)}"


def _count_tower_layers(whole: Tensors) -> dict[str, int]:
    """Return the length of each stack that a tower has."""
    depths: dict[str, int] = {}
    for match in filter(None, map(_IN_A_TOWER.match, whole)):
        depths[match[1]] = max(depths.get(match[1], 0), int(match[2]) + 1)
    return depths


def _place(name: str, args: Arguments, depths: Mapping[str, int]) -> tuple[str, Shape, Shape]:
    """Return the name less the numbers that become axes, those numbers, and the axes' lengths."""
    index: Shape = ()
    counts: Shape = ()
    if (tower := _IN_A_TOWER.match(name)) and not args.get(NUMBERED):
        return tower[1] + name[tower.end() :], (int(tower[2]),), (depths[tower[1]],)
    if layer := names.LAYER.search(name):
        number, count = int(layer[0]), args["num_layers"]
        if (sliding := args.get(STACKS_BY_KIND)) and ".self_attention." in name:
            own = sliding[number]
            number, count = sliding[:number].count(own), sliding.count(own)
            kind = "sliding" if own else "global"
            name = name.replace(".self_attention.", f".self_attention_{kind}.")
        if stacks_layers(args):
            name = name[: layer.start()] + name[layer.end() + 1 :]
            index, counts = (number,), (count,)
    if expert := names.EXPERT.search(name):
        name = name.replace(f".local_experts.{expert[0]}.", ".experts.")
        index, counts = (*index, int(expert[0])), (*counts, args["num_moe_experts"])
    return name, index, counts


def step_files(
    step: str, values: Mapping[str, Any], common: Mapping[str, Any], file_size: int
) -> list[OutputFile]:
    """Return the files of one saved step. `common` is what all ranks load alike."""
    return [
        *write_distributed(step, values, file_size),
        json_file(f"{step}/{BACKEND}", {"sharded_backend": "torch_dist"}),
        write_torch(f"{step}/{COMMON}", common),
    ]
