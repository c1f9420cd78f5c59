"""What rounding with feedback needs of a type."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from refold.tensors.codec import F32, BlockCodec, Plane
from refold.tensors.index import Array
from refold.tensors.packed import Packed
from refold.tensors.tensor import Planes, Shape, Tensor

# The codes and scales of some rows, by name. Each has a row for every such number in a matrix row.
Fields = dict[str, Array]


class Grid(ABC):
    """The values that a type can hold in rows of `cols`, and how it stores them."""

    unit = 1  # columns that share a code

    def __init__(self, codec: BlockCodec, cols: int, block: int, group: int) -> None:
        self.codec, self.cols = codec, cols
        self.block = block  # columns that share any number
        self.group = group  # columns that share all numbers but their codes

    @property
    def planes(self) -> Mapping[str, Plane]:
        return self.codec.planes

    @abstractmethod
    def blank_fields(self, rows: int) -> Fields: ...

    def start_block(self, fields: Fields, number: int, aim: Array, weights: Array) -> None:  # noqa: B027
        """Choose the numbers that the groups of a block share. `aim` is in stored order."""

    @abstractmethod
    def round_group(self, fields: Fields, columns: Array, aim: Array, factor: Array) -> Array:
        """Choose a group's scales and codes for the least `‖factorᵀ (aim - values)‖²`.

        Return those values.
        """

    @abstractmethod
    def pack(self, fields: Fields) -> dict[str, Array]:
        """Return the rows of each plane."""

    def tensor(self, shape: Shape, planes: Planes) -> Tensor:
        """Return the tensor that these planes store."""
        return Packed(shape, self.codec, planes)

    def decode(self, planes: Mapping[str, Array]) -> Array:
        rows = len(next(iter(planes.values())))
        return self.codec.decode(planes, (rows, self.cols), F32.dtype)


def keep_choice(fields: Fields, number: int, candidates: Fields, choice: Array) -> None:
    """Store each row's chosen candidate as the numbers of a group."""
    for name, values in candidates.items():
        fields[name][number] = np.take_along_axis(values, choice[None], 0)[0]
