"""How tensor-parallel ranks share one tensor. Every layout with ranks cuts and joins by this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from refold.basics.errors import RefoldError
from refold.tensors import ops
from refold.tensors.computed import join_replicas
from refold.tensors.tensor import Tensor


@dataclass(frozen=True)
class Cut:
    """Along `axis`, a rank holds an equal slice of each of the tensor's sections, in turn."""

    axis: int
    sections: tuple[int, ...] = (1,)  # their relative lengths: (1, 1) for a fused gate and up
    copies: int = 1  # consecutive ranks that hold the same share

    def share(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        """Return one rank's share of `whole`."""
        number, count = rank // self.copies, ranks // self.copies
        slices = [self._slice(one, number, number + 1, count) for one in self.split(whole)]
        return self.concat(slices)

    def join(self, shares: Sequence[Tensor], name: str) -> Tensor:
        """Return the whole tensor. Copies are compared as they are read."""
        shape, total = shares[0].shape, sum(self.sections)
        if (
            len(shape) <= self.axis
            or 0 in shape
            or any(shape[self.axis] * section % total for section in self.sections)
        ):
            raise RefoldError(f"{name}: {list(shape)} cannot be the shape of a rank's share.")
        starts = range(0, len(shares), self.copies)
        distinct = (join_replicas(shares[i : i + self.copies], name) for i in starts)
        by_section = zip(*map(self.split, distinct), strict=True)
        return self.concat([piece for pieces in by_section for piece in pieces])

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Return the sections of a whole tensor, or of a share."""
        spans = pairwise(accumulate(self.sections, initial=0))
        return [self._slice(tensor, start, stop, sum(self.sections)) for start, stop in spans]

    def concat(self, pieces: Sequence[Tensor]) -> Tensor:
        """Join the pieces into one tensor: the inverse of `split`."""
        joined = ops.concat([_as_matrix(piece) for piece in pieces], self.axis)
        return self._reshape_like(joined, pieces[0])

    def _slice(self, tensor: Tensor, start: int, stop: int, parts: int) -> Tensor:
        size = tensor.shape[self.axis]
        span = range(size * start // parts, size * stop // parts)
        return self._reshape_like(ops.take(_as_matrix(tensor), self.axis, span), tensor)

    def _reshape_like(self, matrix: Tensor, like: Tensor) -> Tensor:
        """Return a matrix with the further dimensions of `like`, as a convolution's weight has."""
        keeps = len(like.shape) > 2 and self.axis == 0
        return ops.reshape(matrix, (matrix.rows, *like.shape[1:])) if keeps else matrix


def _as_matrix(tensor: Tensor) -> Tensor:
    first, *others = tensor.shape
    return ops.reshape(tensor, (first, math.prod(others))) if len(others) > 1 else tensor
