"""A weight with its updates, summed in float32 and rounded once."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from refold.basics.errors import RefoldError
from refold.model.adapter import Update
from refold.tensors import ops, tally
from refold.tensors.arrays import bits, cast, count_non_finite
from refold.tensors.cast_losses import OVERFLOW
from refold.tensors.codec import BF16, F32, F64, Codec, DType
from refold.tensors.computed import CHUNK
from refold.tensors.index import Array, Index, pick
from refold.tensors.leaves import InMemory
from refold.tensors.tensor import Tensor, tiles

# Counted for each tensor: values read, those with an update, and those that ended up different.
SEEN, UPDATED, CHANGED = "merge: seen", "merge: updated", "merge: changed"
_BAND = 2**17  # values that go through every step while they are in the cache


class Merged(Tensor):
    """A matrix or a vector, whose values are those of the float type `codec`."""

    __slots__ = ("base", "gains", "name", "updates")

    def __init__(
        self, base: Tensor, updates: Sequence[Update], codec: Codec, name: str, reads_values: bool
    ) -> None:
        super().__init__(base.shape, codec)
        self.base, self.updates, self.name = base, updates, name
        # DoRA by columns needs every row for any value, so its norms are taken ahead.
        self.gains: dict[int, Array] = {}
        for number, update in enumerate(updates):
            if update.magnitude and update.by_columns and reads_values:
                self.gains[number] = update.magnitude.array(F32.dtype) / self._column_norms(number)

    def in_type(self, codec: Codec) -> "Merged":
        """Return the same sum, rounded to another type."""
        other = copy(self)
        other.codec = codec
        return other

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        usual = self.codec == self.base.codec == BF16 and len(self.updates) == 1
        values = self._in_place(rows, cols) if usual and not self.updates[0].magnitude else None
        return cast(self._in_steps(rows, cols) if values is None else values, dtype)

    def _in_place(self, rows: Index, cols: Index) -> Array | None:
        """Compute the merge in one pass; None if a value is not finite, which needs explaining."""
        from refold.lora.merge_kernels import add_product

        [update], values = self.updates, self.base.read(rows, cols, BF16.dtype)
        values, (b, a) = np.ascontiguousarray(values), _factors(update, rows, cols)
        updated, changed = add_product(bits(values), b, a, np.float32(update.scale))
        if count_non_finite(values):
            return None
        for what, amount in ((SEEN, values.size), (UPDATED, updated), (CHANGED, changed)):
            tally.count(what, self.name, amount)
        return values

    def _in_steps(self, rows: Index, cols: Index) -> Array:
        whole_rows = any(update.magnitude and not update.by_columns for update in self.updates)
        span = range(self.cols) if whole_rows else cols
        exact = self.base.codec.value_type
        out = np.empty((len(rows), len(cols)), self.codec.value_type)
        step, band = (max(1, size // len(span)) for size in (2 * CHUNK, _BAND))
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            old = self.base.read(some, span, exact)
            each = [_factors(update, some, span) for update in self.updates]
            for low in range(0, len(some), band):
                here = slice(low, low + band)
                values = cast(old[here], F32.dtype) if exact != F32.dtype else old[here].copy()
                factors = [(b[here], a) for b, a in each]
                values = self._apply_updates(values, factors, some[here], span)
                new = self._round_and_count(values, old[here])
                place = slice(start + low, start + low + len(new))
                out[place] = pick(new, 1, cols, 0) if whole_rows else new
        return out

    def _apply_updates(
        self,
        values: Array,
        factors: Sequence[tuple[Array, Array]],
        rows: Index,
        cols: Index,
    ) -> Array:
        from refold.lora.merge_kernels import add_product

        values, updated = np.ascontiguousarray(values), 0
        for number, (update, (b, a)) in enumerate(zip(self.updates, factors, strict=True)):
            updated = max(updated, add_product(bits(values), b, a, np.float32(update.scale))[0])
            if update.magnitude and update.by_columns:
                values *= pick(self.gains[number][None], 1, cols, 0)
            elif update.magnitude:
                norms = _nonzero(np.square(values, dtype=np.float64).sum(axis=1))
                values *= (update.magnitude.read(range(1), rows, F32.dtype) / norms).T
        tally.count(UPDATED, self.name, updated)
        return values

    def _round_and_count(self, values: Array, old: Array) -> Array:
        new = cast(values, self.codec.value_type)
        if lost := count_non_finite(new):
            if count_non_finite(values) > count_non_finite(old):
                raise RefoldError(
                    f"{self.name}: the adapter makes it NaN or infinite. Its training diverged, "
                    "or its file is damaged."
                )
            tally.count(OVERFLOW, self.name, lost - count_non_finite(old))
        tally.count(SEEN, self.name, new.size)
        changed = np.count_nonzero(bits(new) != bits(cast(old, new.dtype)))
        tally.count(CHANGED, self.name, int(changed))
        return new

    def _column_norms(self, number: int) -> Array:
        steps = [*self.updates[:number], replace(self.updates[number], magnitude=None)]
        plain = Merged(self.base, steps, F32, self.name, False)
        plain.gains = self.gains
        squares = np.zeros(self.cols)
        for rows, cols in tiles(self.rows, self.cols, CHUNK):
            squares[cols.start : cols.stop] += np.square(plain.read(rows, cols, F64.dtype)).sum(0)
        return _nonzero(squares)


def bias_update(update: Update, bias: Tensor) -> Update:
    """Return LoRA's bias as an update of a vector, which is a matrix of one row."""
    one = InMemory(np.ones((1, 1), np.float32))
    return Update(ops.reshape(bias, (1, bias.size)), one, update.scale)


def _nonzero(squares: Array) -> Array:
    """Return the norms, with 1 for a row of zeros, which then stays as it is."""
    return np.where(squares == 0, 1, np.sqrt(squares)).astype(np.float32)


def _factors(update: Update, rows: Index, cols: Index) -> tuple[Array, Array]:
    """Return these rows of B and columns of A, as the kernel takes them."""
    from refold.lora.merge_kernels import STEP

    rank = range(update.rank + -update.rank % STEP)
    b = ops.pad(update.b, 1, len(rank)).read(rows, rank, F32.dtype)
    a = ops.pad(update.a, 0, len(rank)).read(rank, cols, F32.dtype)
    return np.ascontiguousarray(b), np.ascontiguousarray(a)
