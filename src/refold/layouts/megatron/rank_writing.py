"""Whole tensors, shared out among the files of tensor, pipeline and expert ranks."""

from refold.families.dialects.megatron import names
from refold.families.dialects.megatron.cuts import cut_of
from refold.layouts.common.rank_files import MEGATRON_FILE, Grid, Place
from refold.layouts.megatron.arguments import Arguments
from refold.lazy.tensor import Tensors


def grid_of(args: Arguments) -> Grid:
    sizes = Place(*(args.get(f"{kind}_model_parallel_size") for kind in Place._fields))
    return Grid(sizes, MEGATRON_FILE, args.get("expert_tensor_parallel_size"))


def shared_out(whole: Tensors, args: Arguments) -> dict[Place, Tensors]:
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
        if expert := names.EXPERT.search(name):
            owner, number = divmod(int(expert[0]), experts_each)
            sharers, own_name = grid.expert_tp, names.EXPERT.sub(str(number), name)
        cut = cut_of(name, args, sharers) if sharers > 1 else None
        shares = [cut.share(tensor, n, sharers) if cut else tensor for n in range(sharers)]
        for stage, local in _homes(own_name, stages, args):
            for place in holders[stage, owner]:
                ranks[place][local] = shares[place.tensor % sharers]
    return ranks


def _homes(name: str, stages: int, args: Arguments) -> set[tuple[int, str]]:
    """Return the stages that hold a tensor, each with its name there."""
    if layer := names.LAYER.search(name):
        stage, number = divmod(int(layer[0]), args.get("num_layers") // stages)
        return {(stage, names.LAYER.sub(str(number), name))}
    if name != names.EMBEDDING:
        return {(stages - 1, name)}
    homes = {(0, name)}
    if args.get("mtp_num_layers"):  # these lie in the last stage, and look tokens up too
        homes.add((stages - 1, name))
    elif stages > 1 and args.get("share_embeddings_and_output_weights"):
        homes.add((stages - 1, names.OUTPUT))
    return homes
