"""The grid of files, one for each rank, that Megatron-LM and NeMo 1 save."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from refold.basics.errors import RefoldError, listed
from refold.storage.folder import Folder, Source

MEGATRON_FILE, NEMO_FILE = "model_optim_rng.pt", "model_weights.ckpt"
# Arguments, in any trainer's spelling, that give some stages more layers than others.
UNEVEN_STAGES = (
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
    *("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"),
    *("first_pipeline_num_layers", "last_pipeline_num_layers", "standalone_embedding_stage"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
    "pipeline_model_parallel_layout",
)
_FOLDER = re.compile(r"[mt]p_rank_(\d{2,4})(?:_(?:pp_rank_)?(\d{3,4}))?(?:_(\d{3,4}))?/")
_MOST_LISTED = 4096


class Place(NamedTuple):
    """A rank, or the number of ranks. In this order, places sort as Megatron numbers them."""

    pipeline: int
    expert: int
    tensor: int


@dataclass(frozen=True)
class Grid:
    sizes: Place
    file: str  # the name of each rank's
    expert_tp: int  # the ranks that share one expert

    @property
    def tp(self) -> int:
        return self.sizes.tensor

    @property
    def pp(self) -> int:
        return self.sizes.pipeline

    def places(self, *, all_loaders: bool = False) -> Iterator[Place]:
        """Yield the ranks that save a file, or with `all_loaders` those that look for one."""
        stages, experts, tp = self.sizes
        for stage in range(stages):
            for rank in range((math.lcm if all_loaders else max)(tp, self.expert_tp * experts)):
                yield Place(stage, rank // self.expert_tp % experts, rank % tp)

    def path(self, place: Place) -> str:
        if self.file == NEMO_FILE and self.sizes.pipeline > 1:
            return f"tp_rank_{place.tensor:02d}_pp_rank_{place.pipeline:03d}/{NEMO_FILE}"
        if self.file == NEMO_FILE and self.sizes.tensor == 1:
            return NEMO_FILE
        pipeline = f"_{place.pipeline:03d}" if self.sizes.pipeline > 1 else ""
        expert = f"_{place.expert:03d}" if self.sizes.expert > 1 else ""
        return f"mp_rank_{place.tensor:02d}{pipeline}{expert}/{self.file}"


def whole_grid(source: Source) -> Source:
    """Return the folder of all ranks if the source is one rank's file, and else the source."""
    in_rank_folder = _FOLDER.fullmatch(f"{source.folder.base_name}/")
    is_rank = in_rank_folder and source.file in (MEGATRON_FILE, NEMO_FILE)
    if is_rank and (step := source.folder.above()):
        return Source(step)
    return source


def rank_files(folder: Folder, names: Collection[str]) -> dict[tuple[int, ...], str]:
    """Return the path of each rank's file, by the numbers in its folder's name.

    A folder that lost its file is left out, and is later reported as a missing rank.
    """
    paths: dict[tuple[int, ...], str] = {(): NEMO_FILE} if folder.has(NEMO_FILE) else {}
    for match in filter(None, map(_FOLDER.fullmatch, folder.names())):
        for path in filter(folder.has, (match[0] + name for name in names)):
            paths[tuple(int(number) for number in match.groups() if number)] = path
    return paths


def complete_grid(
    found: Mapping[tuple[int, ...], str],
    where: str,
    stated: tuple[int | None, int | None, int | None],
    *,
    expert_tp: int | None = None,
    second_is_expert: bool = False,
) -> tuple[Grid, dict[Place, str]]:
    """Return the grid and each rank's path, in order. No rank is missing, and none is a stranger.

    `stated` are the saved sizes, in the order of `Place`. One that is None is taken from the files.
    """
    paths = dict(sorted((_place(n, second_is_expert), path) for n, path in found.items()))
    if len(paths) < len(found):
        raise RefoldError(f"{where}: holds the ranks of more than one checkpoint.")
    seen = (max(numbers) + 1 for numbers in zip(*paths, strict=True))
    sizes = Place(*(size or most for size, most in zip(stated, seen, strict=True)))
    grid = Grid(sizes, min(paths.values()).rpartition("/")[2], expert_tp or sizes.tensor)
    if sizes.tensor % grid.expert_tp:
        raise RefoldError(
            f"{where}: expert_tensor_parallel_size is {grid.expert_tp}, which does not divide the "
            "tensor-parallel size, so its ranks overwrote each other's files."
        )
    if missing := list(islice((p for p in grid.places() if p not in paths), _MOST_LISTED)):
        raise RefoldError(
            f"{where}: {listed(map(grid.path, missing))} is missing. Each node may have saved to "
            "its own disk: gather all the ranks in one folder."
        )
    for place, path in paths.items():
        if any(number >= size for number, size in zip(place, sizes, strict=True)):
            raise RefoldError(
                f"{where}: {path} is beyond the parallel sizes in the saved arguments. "
                "It may be left from another checkpoint."
            )
    return grid, paths


def _place(numbers: tuple[int, ...], second_is_expert: bool) -> Place:
    tensor, second, third = (*numbers, 0, 0, 0)[:3]
    if len(numbers) == 2 and second_is_expert:
        return Place(0, second, tensor)
    return Place(second, third, tensor)
