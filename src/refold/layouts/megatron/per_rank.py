"""The `torch` format: a file for each tensor, pipeline and expert rank, joined into one model."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from refold.basics import limits
from refold.basics.errors import RefoldError, listed
from refold.containers.state_dict import flatten
from refold.containers.torch_reader import read_torch
from refold.layouts.common.rank_files import UNEVEN_STAGES, Place, complete_grid
from refold.layouts.megatron.arguments import Arguments
from refold.layouts.megatron.finding import Found
from refold.layouts.megatron.value_head import count_labels
from refold.spellings.megatron import names
from refold.spellings.megatron.cuts import LABELS, cut_of
from refold.spellings.megatron.names import EXPERT
from refold.tensors import ops
from refold.tensors.computed import join_replicas
from refold.tensors.tensor import Tensor, Tensors

_VIRTUAL_STAGE = re.compile(r"model_?(\d{1,3})")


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


class Ranks:
    """Every rank's file. None is missing, and all are of one iteration."""

    def __init__(self, found: Found) -> None:
        self.name = found.step.name
        files = {path: read_rank(found, path) for _, path in sorted(found.rank_files.items())}
        first = next(iter(files.values()))
        args = found.arguments(first.run)
        labels = count_labels((stage for file in files.values() for stage in file.stages), args)
        self.arguments = args = args.with_values({LABELS: labels})
        pp, ep, tp = (args.count(f"{kind}_model_parallel_size") for kind in Place._fields)
        grid, paths = complete_grid(
            found.rank_files,
            self.name,
            (pp, ep, tp),
            expert_tp=args.count("expert_tensor_parallel_size"),
            second_is_expert=_names_experts(args, list(files.values())),
        )
        self.files = {place: files[path] for place, path in paths.items()}
        self.sizes, self.expert_tp = grid.sizes, grid.expert_tp
        # Without arguments, nothing says that the highest stage or expert rank is the last.
        self.may_lack_ranks = (
            "pipeline_model_parallel_size" not in args and max(map(len, found.rank_files)) > 1
        )
        for file in files.values():
            steps = [n if type(n := f.run["iteration"]) is int else None for f in (file, first)]
            if steps[0] != steps[1] or len(file.stages) != len(first.stages):
                raise RefoldError(
                    f"{self.name}: {file.path} and {first.path} differ in their iteration or their "
                    "virtual stages. They come from different checkpoints."
                )

    def join(self, layers: int | None) -> Tensors:
        """Return the tensors of a single rank. Replicas are compared as they are read."""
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
        if tied and names.EMBEDDING in copies and not self.arguments[LABELS]:
            heads = copies.pop(names.OUTPUT, [])
            # With MTP layers it has the embedding itself, and never uses this.
            copies[names.EMBEDDING] += heads if len(copies[names.EMBEDDING]) == 1 else []
        return {name: join_replicas(_alike(held, name), name) for name, held in copies.items()}

    def _first_layers(self, stages: list[Tensors], layers: int | None) -> list[int]:
        """Layers restart at 0 in each stage. Counting them serves any uneven split."""
        counts = [_count(names.LAYER, stage) for stage in stages]
        if len(stages) > 1 and layers and sum(counts) != layers:
            # A run that froze whole layers may not have saved them.
            even = not self.may_lack_ranks and not any(map(self.arguments.get, UNEVEN_STAGES))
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
        rows = next(iter(everything[0].shape), 0)
        cut = cut_of(name, self.arguments, len(by_rank), rows) if len(by_rank) > 1 else None
        if not cut:
            return join_replicas(everything, name)
        return cut.join([join_replicas(by_rank[rank], name) for rank in sorted(by_rank)], name)

    def _local_experts(self) -> int:
        return (self.arguments.count("num_moe_experts") or 0) // self.sizes.expert

    def _own_tensors(self, stored: Tensors) -> Tensors:
        return names.unique(
            one
            for name, tensor in stored.items()
            for one in self._by_expert(names.strip_prefixes(name), tensor)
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
    return all(names.EMBEDDING in map(names.strip_prefixes, file.stages[0]) for file in files)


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
