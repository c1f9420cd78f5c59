"""Whole tensors, shared out among the files of tensor, pipeline and expert ranks."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from refold.basics.errors import RefoldError
from refold.layouts.common.rank_files import MEGATRON_FILE, Grid, Place
from refold.layouts.megatron.arguments import Arguments
from refold.spellings.megatron import names
from refold.spellings.megatron.cuts import cut_of
from refold.tensors.tensor import Tensors

UNEVEN = {  # Megatron-LM's name: megatron-core's
    "decoder_first_pipeline_num_layers": "num_layers_in_first_pipeline_stage",
    "decoder_last_pipeline_num_layers": "num_layers_in_last_pipeline_stage",
}


def stage_sizes(args: Mapping[str, Any], stages: int) -> list[int]:
    """Return the number of layers in each stage. They add up only if the others share evenly."""
    first, last = ([args[flag]] if args.get(flag) else [] for flag in UNEVEN)
    others = stages - len(first + last)
    return first + [(args["num_layers"] - sum(first + last)) // max(others, 1)] * others + last


def grid_of(args: Arguments) -> Grid:
    sizes = Place(*(args[f"{kind}_model_parallel_size"] for kind in Place._fields))
    return Grid(sizes, MEGATRON_FILE, args["expert_tensor_parallel_size"])


def share_out(whole: Tensors, args: Arguments) -> dict[Place, Tensors]:
    """Return each rank's state dict. `whole` has the names of the table."""
    grid, spelled = grid_of(args), names.in_state_dict(whole, args)
    stages, expert_ranks, tp = grid.sizes
    ranks: dict[Place, Tensors] = {place: {} for place in sorted(grid.places(all_loaders=True))}
    holders: dict[tuple[int, int | None], list[Place]] = {}  # by stage, and expert rank or None
    for place in ranks:
        for expert in (None, place.expert):
            holders.setdefault((place.pipeline, expert), []).append(place)
    experts_each = (args.get("num_moe_experts") or 0) // expert_ranks
    for name, tensor in spelled.items():
        owner, sharers, own_name = None, tp, name
        if numbered := names.EXPERT.search(name):
            owner, number = divmod(int(numbered[0]), experts_each)
            sharers, own_name = grid.expert_tp, names.EXPERT.sub(str(number), name)
        cut = cut_of(name, args, sharers) if sharers > 1 else None
        if cut and tensor.shape[cut.axis] * cut.copies % sharers:
            raise RefoldError(f"{sharers} ranks cannot share {name} evenly. Choose another --tp.")
        shares = [cut.share(tensor, n, sharers) if cut else tensor for n in range(sharers)]
        for stage, local in _homes(own_name, stages, args):
            for place in holders[stage, owner]:
                ranks[place][local] = shares[place.tensor % sharers]
    return ranks


def _homes(name: str, stages: int, args: Arguments) -> set[tuple[int, str]]:
    """Return the stages that hold a tensor, each with its name there."""
    if layer := names.LAYER.search(name):
        starts = list(accumulate(stage_sizes(args, stages), initial=0))
        stage = bisect_right(starts, int(layer[0])) - 1
        return {(stage, names.LAYER.sub(str(int(layer[0]) - starts[stage]), name))}
    if name != names.EMBEDDING:
        is_late = name.startswith(("decoder.", "mtp.", "output_layer."))
        return {(stages - 1 if is_late else 0, name)}
    homes = {(0, name)}
    if args.get("mtp_num_layers"):  # these lie in the last stage, and look tokens up too
        homes.add((stages - 1, name))
    if stages > 1 and args.get("share_embeddings_and_output_weights"):
        homes.add((stages - 1, names.OUTPUT))
    return homes
