"""The `torch` format: a file for each tensor, pipeline and expert rank, joined into one model."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple

from refold import limits
from refold.containers.state_dict import flatten
from refold.containers.torch_reader import read_torch
from refold.errors import RefoldError, listed
from refold.layouts.megatron import names
from refold.layouts.megatron.arguments import Arguments
from refold.layouts.megatron.finding import NEMO_RANK_FILE, RANK_FILE, Found
from refold.layouts.megatron.parallel import EXPERT, cut_of
from refold.lazy import ops
from refold.lazy.computed import replicated
from refold.lazy.tensor import Tensor, Tensors

_VIRTUAL_STAGE = re.compile(r"model_?(\d{1,3})")
_UNEVEN_STAGES = (
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
    *("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
    "pipeline_model_parallel_layout",
)


class Place(NamedTuple):
    """A rank, or the number of ranks. In this order, places sort as Megatron numbers them."""

    pipeline: int
    expert: int
    tensor: int


def rank_folder(place: Place, sizes: Place) -> str:
    pipeline = f"_{place.pipeline:03d}" if sizes.pipeline > 1 else ""
    expert = f"_{place.expert:03d}" if sizes.expert > 1 else ""
    return f"mp_rank_{place.tensor:02d}{pipeline}{expert}"


@dataclass(frozen=True)
class RankFile:
    path: str
    stages: list[Tensors]  # one, or one for each virtual stage
    run: dict[str, Any]  # the arguments, the iteration and the version
    has_training_state: bool

    @property
    def stored(self) -> Tensors:
        if len(self.stages) == 1:
            return self.stages[0]
        stages = enumerate(self.stages)
        return {f"model{n}.{name}": t for n, held in stages for name, t in held.items()}


def read_rank(found: Found, path: str) -> RankFile:
    blob = found.step.open(path)
    state = read_torch(blob, any_class=True)
    if not isinstance(state, dict):
        raise RefoldError(f"{blob.name}: holds no state dict.")
    matches = (_VIRTUAL_STAGE.fullmatch(key) for key in state if isinstance(key, str))
    virtual = {int(match[1]): state[match[0]] for match in matches if match}
    if sorted(virtual) != list(range(len(virtual))):
        raise RefoldError(f"{blob.name}: some of its virtual pipeline stages are missing.")
    stages = [
        {name: t for name, t in flatten(held, blob.name).items() if not names.is_bookkeeping(name)}
        for held in [virtual[n] for n in sorted(virtual)] or [state.get("model", state)]
    ]
    run = {key: state.get(key) for key in ("args", "iteration", "checkpoint_version")}
    return RankFile(path, stages, run, bool(state.get("optimizer")))


class Grid:
    """Every rank's file. None is missing, and all are of one iteration."""

    def __init__(self, found: Found) -> None:
        self.name = found.step.name
        files = {key: read_rank(found, path) for key, path in sorted(found.rank_files.items())}
        first = next(iter(files.values()))
        self.arguments = args = found.arguments(first.run)
        two_parts_are_experts = _names_experts(args, list(files.values()))
        placed = {_place(numbers, two_parts_are_experts): file for numbers, file in files.items()}
        if len(placed) < len(files):
            raise RefoldError(f"{self.name}: holds the ranks of more than one checkpoint.")
        self.files = dict(sorted(placed.items()))
        self.sizes = self._sizes()
        self.expert_tp = args.count("expert_tensor_parallel_size") or self.sizes.tensor
        self._require_complete(first.path)
        # Without arguments, nothing says that the highest stage or expert rank is the last.
        self.may_lack_ranks = (
            "pipeline_model_parallel_size" not in args and max(map(len, files)) > 1
        )
        for file in files.values():
            steps = [n if type(n := f.run["iteration"]) is int else None for f in (file, first)]
            if steps[0] != steps[1] or len(file.stages) != len(first.stages):
                raise RefoldError(
                    f"{self.name}: {file.path} and {first.path} differ in their iteration or their "
                    "virtual stages. They come from different checkpoints."
                )

    def _sizes(self) -> Place:
        seen = Place(*(max(numbers) + 1 for numbers in zip(*self.files, strict=True)))
        stated = (self.arguments.count(f"{kind}_model_parallel_size") for kind in Place._fields)
        return Place(*(size or most for size, most in zip(stated, seen, strict=True)))

    def _expected(self) -> Iterator[Place]:
        """Where experts are cut less finely than the rest, fewer ranks than the product save."""
        stages, experts, tp = self.sizes
        for stage in range(stages):
            for rank in range(max(tp, self.expert_tp * experts)):
                yield Place(stage, rank // self.expert_tp % experts, rank % tp)

    def _require_complete(self, example: str) -> None:
        if self.sizes.tensor % self.expert_tp:
            raise RefoldError(
                f"{self.name}: expert_tensor_parallel_size is {self.expert_tp}, which does not "
                "divide the tensor-parallel size, so its ranks overwrote each other's files."
            )
        if missing := list(islice((p for p in self._expected() if p not in self.files), 4096)):
            paths = (self._path(place, example.endswith(NEMO_RANK_FILE)) for place in missing)
            raise RefoldError(
                f"{self.name}: {listed(paths)} is missing. Each node may have saved to its own "
                "disk: gather all the ranks in one folder."
            )
        for place, file in self.files.items():
            if any(number >= size for number, size in zip(place, self.sizes, strict=True)):
                raise RefoldError(
                    f"{self.name}: {file.path} is beyond the parallel sizes in the saved "
                    "arguments. It may be left from another checkpoint."
                )

    def _path(self, place: Place, nemo: bool) -> str:
        if nemo and self.sizes.pipeline > 1:
            return f"tp_rank_{place.tensor:02d}_pp_rank_{place.pipeline:03d}/{NEMO_RANK_FILE}"
        return f"{rank_folder(place, self.sizes)}/{NEMO_RANK_FILE if nemo else RANK_FILE}"

    def joined(self, layers: int | None) -> Tensors:
        """The tensors of a single rank. Replicas are compared as they are read."""
        stages = [
            (virtual, pipeline)
            for virtual in range(len(next(iter(self.files.values())).stages))
            for pipeline in range(self.sizes.pipeline)
        ]
        joined = [self._stage(*stage) for stage in stages]
        copies: dict[str, list[Tensor]] = defaultdict(list)
        for first, tensors in zip(self._first_layers(joined, layers), joined, strict=False):
            for name, tensor in tensors.items():
                copies[_renumbered(names.LAYER, name, first)].append(tensor)
        # The last stage keeps a copy of a tied embedding.
        tied = self.arguments.get("share_embeddings_and_output_weights")
        if tied and names.EMBEDDING in copies:
            copies[names.EMBEDDING] += copies.pop(names.OUTPUT, [])
        return {name: replicated(_alike(held, name), name) for name, held in copies.items()}

    def _first_layers(self, stages: list[Tensors], layers: int | None) -> list[int]:
        """Layers restart at 0 in each stage. Counting them serves any uneven split."""
        counts = [_count(names.LAYER, stage) for stage in stages]
        if len(stages) > 1 and layers and sum(counts) != layers:
            # A run that froze whole layers may not have saved them.
            even = not self.may_lack_ranks and not any(map(self.arguments.get, _UNEVEN_STAGES))
            if not even or layers % len(stages) or max(counts) > layers // len(stages):
                raise RefoldError(
                    f"{self.name}: its pipeline stages hold {listed(counts, 16)} layers, and the "
                    f"model has {layers}. Stage {self.sizes.pipeline} may be missing."
                )
            counts = [layers // len(stages)] * len(stages)
        return [0, *accumulate(counts)]

    def _stage(self, virtual: int, pipeline: int) -> Tensors:
        held = {
            place: self._own_tensors(file.stages[virtual])
            for place, file in self.files.items()
            if place.pipeline == pipeline
        }
        first, *others = held
        for place in others:
            if odd := held[place].keys() ^ held[first].keys():
                raise RefoldError(
                    f"{self.name}: only one of {self.files[first].path} and "
                    f"{self.files[place].path} has {listed(sorted(odd), 3)}."
                )
        local_experts = self._local_experts() or _count(EXPERT, held[first])
        shares: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for place, tensors in held.items():
            for name, tensor in tensors.items():
                whole = _renumbered(EXPERT, name, place.expert * local_experts)
                ranks = self.expert_tp if EXPERT.search(name) else self.sizes.tensor
                shares[whole][place.tensor % ranks].append(tensor)
        return {name: self._whole(name, by_rank) for name, by_rank in shares.items()}

    def _whole(self, name: str, by_rank: dict[int, list[Tensor]]) -> Tensor:
        everything = _alike([tensor for copies in by_rank.values() for tensor in copies], name)
        cut = cut_of(name, gated=self.arguments.get("gated_linear_unit") is not False)
        if cut is None or len(by_rank) == 1:
            return replicated(everything, name)
        return cut.join([replicated(by_rank[rank], name) for rank in sorted(by_rank)], name)

    def _local_experts(self) -> int:
        return (self.arguments.count("num_moe_experts") or 0) // self.sizes.expert

    def _own_tensors(self, stored: Tensors) -> Tensors:
        return names.unique(
            one
            for name, tensor in stored.items()
            for one in self._by_expert(names.unprefixed(name), tensor)
        )

    def _by_expert(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """The older grouped GEMM keeps [experts, inputs, outputs] under the shape of a matrix."""
        if not name.endswith((".experts.weight1", ".experts.weight2")):
            yield name, tensor
            return
        experts, hidden = self._local_experts(), self.arguments.count("hidden_size")
        if not (hidden and 0 < experts <= limits.EXPERTS) or tensor.size % (experts * hidden):
            raise RefoldError(f"{self.name}: the saved arguments do not give the shape of {name}.")
        inner, stem, number = tensor.size // (experts * hidden), name[: -len("weight1")], name[-1]
        shape = (experts, hidden, inner) if number == "1" else (experts, inner, hidden)
        for expert, one in enumerate(ops.unstack(ops.reshape(tensor, shape))):
            yield f"{stem}linear_fc{number}.weight{expert}", ops.transpose(one)


def _names_experts(args: Arguments, files: list[RankFile]) -> bool:
    """Whether the second of two numbers in a folder's name is the expert rank, or the stage."""
    if stages := args.count("pipeline_model_parallel_size"):
        return stages == 1 and (args.count("expert_model_parallel_size") or 1) > 1
    return all(names.EMBEDDING in map(names.unprefixed, file.stages[0]) for file in files)


def _place(numbers: tuple[int, ...], two_parts_are_experts: bool) -> Place:
    tensor, *rest = numbers
    if len(rest) == 1 and two_parts_are_experts:
        return Place(0, rest[0], tensor)
    pipeline, expert = (*rest, 0, 0)[:2]
    return Place(pipeline, expert, tensor)


def _count(number: re.Pattern[str], tensors: Tensors) -> int:
    return max((int(match[0]) + 1 for match in map(number.search, tensors) if match), default=0)


def _renumbered(number: re.Pattern[str], name: str, first: int) -> str:
    return number.sub(lambda match: str(int(match[0]) + first), name, 1) if first else name


def _alike(tensors: list[Tensor], name: str) -> list[Tensor]:
    if len({(tensor.shape, tensor.codec) for tensor in tensors}) > 1:
        raise RefoldError(
            f"{name:.200}: the ranks hold it in different shapes or types. "
            "The files may come from different checkpoints."
        )
    return tensors
