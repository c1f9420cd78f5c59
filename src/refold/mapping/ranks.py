"""Tensor parallelism. Roles are sliced by named axes, and a table then applies to each rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from refold.errors import RefoldError
from refold.lazy import ops
from refold.lazy.computed import replicated
from refold.lazy.tensor import Tensor
from refold.model.roles import WEIGHT, Axes, Geometry, Key, length

_WHAT = {
    "group": "key/value heads",
    "head": "query heads for each key/value head",
    "ff": "feed-forward channels",
    "expert_ff": "expert channels",
    "vocab": "tokens of the vocabulary",
    "hidden": "hidden channels",
}


@dataclass(frozen=True)
class Split:
    """How a layout divides a model among ranks. A role with none of `axes` is replicated."""

    axes: tuple[str, ...] = ("group", "ff", "expert_ff", "vocab")
    roles: Mapping[str, str | None] = field(default_factory=dict)  # exceptions: role to axis
    repeat_groups: bool = False  # with fewer key/value heads than ranks, ranks share them
    pad: Mapping[str, int] = field(default_factory=dict)  # role: a share is a multiple of this


@dataclass(frozen=True)
class _Cut:
    side: int  # 0 for outputs, 1 for inputs
    whole: int  # the length before padding
    share: int
    copies: int  # consecutive ranks that hold the same share


class Sharding:
    """A split of one model. `geometry` is that of a single rank."""

    def __init__(self, split: Split, geometry: Geometry, ranks: int) -> None:
        self.ranks = ranks
        self.geometry = dict(geometry)
        self._cuts: dict[str, _Cut] = {}
        for role, axes in geometry.items():
            wanted = (split.roles[role],) if role in split.roles else split.axes
            for side, named in enumerate((axes.outputs, axes.inputs)):
                if named and named[0][0] in wanted:
                    local, copies = self._local(split, role, axes, side)
                    share = length((local.outputs, local.inputs)[side])
                    self.geometry[role] = local
                    self._cuts[role] = _Cut(side, length(named), share, copies)
                    break

    def _local(self, split: Split, role: str, axes: Axes, side: int) -> tuple[Axes, int]:
        named = (axes.outputs, axes.inputs)[side]
        (axis, size), ranks = named[0], self.ranks
        if multiple := split.pad.get(role):
            return axes.resized({axis: multiple * -(-size // (multiple * ranks))}), 1
        if axis == "group" and split.repeat_groups and size < ranks and ranks % size == 0:
            heads = dict(named).get("head")
            if heads is None:
                return axes.resized({"group": 1}), ranks // size
            return axes.resized({"group": 1, "head": self._divide("head", heads, ranks // size)}), 1
        return axes.resized({axis: self._divide(axis, size, ranks)}), 1

    def _divide(self, axis: str, size: int, parts: int) -> int:
        if size % parts:
            raise RefoldError(
                f"{self.ranks} ranks cannot share {size} {_WHAT.get(axis, axis)} evenly. "
                "To write, choose a --tp that divides them. On reading, a rank may be missing."
            )
        return size // parts

    def share(
        self, role: str, side: int, tensor: Tensor, rank: int, axis: int | None = None
    ) -> Tensor:
        """A rank's part of anything whose `axis` (by default `side`) runs along a role's side."""
        cut = self._cuts.get(role)
        if cut is None or cut.side != side:
            return tensor
        axis = side if axis is None else axis
        start = rank // cut.copies * cut.share
        padded = ops.pad(tensor, axis, cut.share * self.ranks // cut.copies)
        return ops.take(padded, axis, range(start, start + cut.share))

    def cut(self, tensors: Mapping[Key, Tensor], rank: int) -> dict[Key, Tensor]:
        shares = {}
        for key, tensor in tensors.items():
            cut = self._cut_of(key)
            shares[key] = self.share(key.role, cut.side, tensor, rank) if cut else tensor
        return shares

    def join(self, ranks: Sequence[Mapping[Key, Tensor]]) -> dict[Key, Tensor]:
        """Padding is trimmed. Replicas are compared as they are read."""
        return {key: self._joined(key, [rank[key] for rank in ranks]) for key in ranks[0]}

    def _joined(self, key: Key, shares: list[Tensor]) -> Tensor:
        cut = self._cut_of(key)
        copies = cut.copies if cut else len(shares)
        distinct = [
            replicated(shares[i : i + copies], str(key)) for i in range(0, len(shares), copies)
        ]
        if cut is None:
            return distinct[0]
        return ops.take(ops.concat(distinct, cut.side), cut.side, range(cut.whole))

    def _cut_of(self, key: Key) -> _Cut | None:
        cut = self._cuts.get(key.role)
        return cut if cut and (cut.side == 0 or key.part == WEIGHT) else None
