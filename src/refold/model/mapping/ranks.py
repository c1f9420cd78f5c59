"""Tensor parallelism. Roles are sliced by named axes, and a table then applies to each rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from refold.basics.errors import RefoldError
from refold.model.mapping.cuts import Cut
from refold.model.roles import WEIGHT, Axes, Geometry, Key, Role, length
from refold.tensors import ops
from refold.tensors.computed import join_replicas
from refold.tensors.tensor import Tensor

_IN_WORDS = {  # for errors only
    "group": "key/value heads",
    "head": "query heads for each key/value head",
    "ff": "feed-forward channels",
    "expert_ff": "expert channels",
    "vocab": "tokens of the vocabulary",
    "hidden": "hidden channels",
}


@dataclass(frozen=True)
class Split:
    """How a layout divides a model among ranks. By default each role says which axis is cut."""

    roles: Mapping[str, str | None] = field(default_factory=dict)  # exceptions: role to axis
    # With more ranks than key/value heads, ranks share them and divide their query heads.
    repeat_groups: bool = False
    pad: Mapping[str, int] = field(default_factory=dict)  # role: a share is a multiple of this


@dataclass(frozen=True)
class _RoleCut:
    local: Axes
    cut: Cut  # along the outputs (0) or the inputs (1)
    whole: int  # the length before padding

    @property
    def share(self) -> int:
        return length((self.local.outputs, self.local.inputs)[self.cut.axis])


class Sharding:
    """A split of one model. `geometry` is that of a single rank."""

    def __init__(self, split: Split, geometry: Geometry, ranks: int) -> None:
        self.split, self.ranks, self._whole = split, ranks, geometry
        self._role_cut = cache(self._find_cut)
        self.geometry = geometry.resized(self._local) if ranks > 1 or split.pad else geometry

    def _local(self, name: str, role: Role) -> Axes:
        cut = self._role_cut(name, role)
        return cut.local if cut else role.axes

    def _find_cut(self, name: str, role: Role) -> _RoleCut | None:
        split, ranks, axes = self.split, self.ranks, role.axes
        wanted = (split.roles[name],) if name in split.roles else role.cut
        for side, named in enumerate((axes.outputs, axes.inputs)):
            if not (wanted and named and named[0][0] == wanted[0]):
                continue
            (axis, size), copies = named[0], 1
            if multiple := split.pad.get(name):
                local = {axis: multiple * -(-size // (multiple * ranks))}
            elif not (split.repeat_groups and size < ranks and ranks % size == 0):
                local = {axis: self._divide(axis, size, ranks)}
            elif len(wanted) > 1:
                local = {axis: 1, named[1][0]: self._divide(*named[1], ranks // size)}
            else:
                local, copies = {axis: 1}, ranks // size
            return _RoleCut(axes.resized(local), Cut(side, copies=copies), length(named))
        return None

    def _divide(self, axis: str, size: int, parts: int) -> int:
        if size % parts:
            raise RefoldError(
                f"{self.ranks} ranks cannot share {size} {_IN_WORDS.get(axis, axis)} evenly. "
                "To write, choose a --tp that divides them. On reading, a rank may be missing."
            )
        return size // parts

    def share(self, key: Key, side: int, tensor: Tensor, rank: int) -> Tensor:
        """Return a rank's part of anything whose axis `side` runs along that side of a role."""
        found = self._cut_of(key)
        if found is None or found.cut.axis != side:
            return tensor
        padded = ops.pad(tensor, side, found.share * self.ranks // found.cut.copies)
        return found.cut.share(padded, rank, self.ranks)

    def cut(self, tensors: Mapping[Key, Tensor], rank: int) -> dict[Key, Tensor]:
        shares = {}
        for key, tensor in tensors.items():
            found = self._cut_of(key)
            shares[key] = self.share(key, found.cut.axis, tensor, rank) if found else tensor
        return shares

    def join(self, ranks: Sequence[Mapping[Key, Tensor]]) -> dict[Key, Tensor]:
        """Return whole tensors. Padding is trimmed, and replicas are compared as they are read."""
        if self.geometry is self._whole:
            return dict(ranks[0])
        return {key: self._join_shares(key, [rank[key] for rank in ranks]) for key in ranks[0]}

    def _join_shares(self, key: Key, shares: list[Tensor]) -> Tensor:
        found = self._cut_of(key)
        if found is None:
            return join_replicas(shares, str(key))
        return ops.take(found.cut.join(shares, str(key)), found.cut.axis, range(found.whole))

    def _cut_of(self, key: Key) -> _RoleCut | None:
        if self.geometry is self._whole:
            return None
        cut = self._role_cut(key.role, self._whole[key])
        return cut if cut and (cut.cut.axis == 0 or key.part == WEIGHT) else None
