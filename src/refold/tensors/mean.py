"""The weighted mean of several tensors, summed in float32 and rounded once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refold.basics.errors import RefoldError
from refold.tensors import tally
from refold.tensors.arrays import cast, count_non_finite
from refold.tensors.cast_losses import OVERFLOW
from refold.tensors.codec import BF16, F16, F32, DType, Scalar
from refold.tensors.computed import CHUNK, is_stored
from refold.tensors.index import Array, Index
from refold.tensors.tensor import Tensor


class Term(NamedTuple):
    tensor: Tensor
    weight: float
    owner: str  # the model that it comes from, for errors


class Mean(Tensor):
    """Its values are those of `codec`. Memory does not grow with the number of terms."""

    __slots__ = ("name", "terms")
    codec: Scalar

    def __init__(self, terms: Sequence[Term], codec: Scalar, name: str) -> None:
        super().__init__(terms[0].tensor.shape, codec)
        self.terms, self.name = terms, name

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        out = np.empty((len(rows), len(cols)), _in_kernel(self.codec.dtype))
        step = max(1, CHUNK // len(cols))
        for start in range(0, len(rows), step):
            band, means = rows[start : start + step], out[start : start + step]
            self._fill(means, band, cols)
            if count_non_finite(means):
                self._explain(means, band, cols)
        return cast(out, dtype)

    def _fill(self, means: Array, rows: Index, cols: Index) -> None:
        from refold.tensors.mean_kernel import AT_ONCE, add_up

        held: list[tuple[Array, float]] = []
        for term in self.terms:
            if len(held) == AT_ONCE:
                add_up(held, 1, sums := np.empty(means.shape, F32.dtype))
                held = [(sums, 1)]
            held.append((_read(term.tensor, rows, cols), term.weight))
        add_up(held, sum(term.weight for term in self.terms), means)

    def _explain(self, means: Array, rows: Index, cols: Index) -> None:
        """Refuse a NaN or an infinity that not all the models have, and count the overflows."""
        finite = [np.isfinite(_read(term.tensor, rows, cols)) for term in self.terms]
        in_any = np.logical_or.reduce(finite)
        for term, own in zip(self.terms, finite, strict=True):
            if (in_any & ~own).any():
                raise RefoldError(
                    f"{term.owner}: {self.name} holds a NaN or an infinity, which would spoil the "
                    "average. Its training diverged, or its file is damaged."
                )
        tally.count(OVERFLOW, self.name, int(np.count_nonzero(in_any & ~np.isfinite(means))))

    @property
    def column_major(self) -> bool:
        return any(term.tensor.column_major for term in self.terms)


def _in_kernel(dtype: DType) -> DType:
    return dtype if dtype in (BF16.dtype, F16.dtype) else F32.dtype


def _read(tensor: Tensor, rows: Index, cols: Index) -> Array:
    """Return stored values in their own type, and computed ones before they are rounded."""
    dtype = _in_kernel(tensor.codec.value_type) if is_stored(tensor) else F32.dtype
    return np.ascontiguousarray(tensor.read(rows, cols, dtype))
