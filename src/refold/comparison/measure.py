"""Reading every value of both sides, and summing up how they differ."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from refold.comparison.pair import Pair, Workers, tiles_of
from refold.comparison.tolerance import Tolerance
from refold.lazy import ops
from refold.lazy.codec import F32, F64, DType, Scalar
from refold.lazy.index import Array, Index
from refold.lazy.packed import size_in_bytes
from refold.lazy.tensor import Tensor
from refold.threads import ordered_map

_PEAK_OVER_RMS = 4.0  # in a row of normally distributed values
_STRETCHES = (256, 192, 160, 128, 96, 64)  # the first that divides a row is used
_SAFE_IN_F32 = (1e-24, 1e30)  # sums of squares; beyond these, float32 underflows or overflows


@dataclass(slots=True)
class Measure:
    """Sums over the finite values `a` of one side, and their differences `d = b - a`."""

    count: int = 0
    a: float = 0.0
    d: float = 0.0
    aa: float = 0.0
    bb: float = 0.0
    ad: float = 0.0
    dd: float = 0.0
    peaks: float = 0.0  # the sum of squares that normal rows with the same peaks would have
    far: int = 0  # values that are further apart than the tolerance allows
    non_finite_a: int = 0  # where the other side does not have the same
    non_finite_b: int = 0
    max_abs: float = 0.0
    first_far: tuple[int, int] | None = None  # row, column

    def add(self, other: Measure) -> None:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.max_abs = max(self.max_abs, other.max_abs)
        self.first_far = min(filter(None, (self.first_far, other.first_far)), default=None)

    @property
    def equal(self) -> bool:
        return not (self.max_abs or self.far or self.non_finite_a or self.non_finite_b)

    @property
    def rel_rms(self) -> float:
        """Relative to A, unless that is all zero."""
        return math.sqrt(self.dd / (self.aa or self.dd)) if self.dd else 0.0

    def rms(self, squares: float) -> float:
        return math.sqrt(max(squares, 0.0) / self.count) if self.count else 0.0

    @property
    def scale_share(self) -> float:
        """How much of `dd` one factor accounts for."""
        return self.ad * self.ad / self.aa if self.aa else 0.0

    @property
    def offset_share(self) -> float:
        """How much of `dd` one added constant accounts for."""
        return self.d * self.d / self.count if self.count else 0.0

    def allowed(self, tolerance: Tolerance) -> float:
        size = self.rms(self.bb if tolerance.b_is_finer else self.aa)
        return tolerance.rms(size, self.rms(self.peaks))

    def within(self, tolerance: Tolerance) -> bool:
        if self.far or self.non_finite_a or self.non_finite_b:
            return False
        if self.equal or not tolerance.quantized:
            return True
        allowed = self.allowed(tolerance)
        # Noise has little trend. Least squares shrinks values by about the square of its error.
        trend = allowed * max(0.6, tolerance.relative) if self.count >= 1024 else allowed
        return (
            self.rms(self.dd) <= allowed
            and self.rms(max(self.scale_share, self.offset_share)) <= trend
        )


_SUMS = [field.name for field in fields(Measure) if field.name not in ("max_abs", "first_far")]


def measure_all(pairs: Sequence[Pair], workers: Workers) -> list[Measure]:
    """The two tensors of each pair have one shape."""
    totals = [Measure() for _ in pairs]
    _add_tiles(pairs, totals, workers, skip_copies=True)
    # Tiles with equal bytes were not decoded, but a relative error needs their size too.
    partial = [i for i, total in enumerate(totals) if total.count < pairs[i].a.size]
    partial = [i for i in partial if not totals[i].equal]
    for i in partial:
        totals[i] = Measure()
    again, sums = [pairs[i] for i in partial], [totals[i] for i in partial]
    _add_tiles(again, sums, workers, skip_copies=False)
    return totals


def _add_tiles(
    pairs: Sequence[Pair], totals: list[Measure], workers: Workers, *, skip_copies: bool
) -> None:
    def work(task: tuple[int, range, range]) -> tuple[int, int, Measure | None]:
        number, rows, cols = task
        return number, len(rows) * len(cols), _tile(pairs[number], rows, cols, skip_copies)

    tasks = ((i, *tile) for i, pair in enumerate(pairs) for tile in tiles_of(pair.a, pair.b))
    sizes = [size_in_bytes(pair.a) for pair in pairs] if workers.progress else []
    done, everything = 0.0, sum(sizes)
    for number, count, measure in ordered_map(work, tasks, workers.threads):
        if measure:
            totals[number].add(measure)
        if workers.progress:
            done += sizes[number] * count / pairs[number].a.size
            workers.progress(round(done), everything)


def same_bytes(a: Array, b: Array) -> bool:
    x, y = (np.ascontiguousarray(side).reshape(-1).view(np.uint8) for side in (a, b))
    word = f"u{math.gcd(x.size, 8)}"
    return bool((x.view(word) == y.view(word)).all())


def working_type(a: Tensor, b: Tensor) -> DType:
    """A float type that holds the values of both."""
    types = (a.codec.value_type, b.codec.value_type)
    return F32.dtype if all(t.itemsize <= 2 or t == F32.dtype for t in types) else F64.dtype


def values_of(tensor: Tensor, rows: Index, cols: Index, dtype: DType) -> Array:
    """As `read`. A complex number counts as the sum of its parts."""
    if tensor.codec.value_type.kind != "c":
        return tensor.read(rows, cols, dtype)
    values = tensor.read(rows, cols, tensor.codec.value_type)
    return np.asarray(values.real + values.imag, dtype)


def _tile(pair: Pair, rows: range, cols: range, skip_copies: bool) -> Measure | None:
    """None if the two sides hold the same bytes."""
    a, b = pair.a, pair.b
    one_type = a.codec == b.codec
    if skip_copies and one_type and (a is b or _same_stored(a, b, rows, cols)):
        return None
    dtype = working_type(a, b)
    with np.errstate(all="ignore"):
        x, y = (np.ascontiguousarray(values_of(side, rows, cols, dtype)) for side in (a, b))
        measure = _summed(x, y, pair.tolerance)
    if one_type and a.codec.value_type.kind in "iuc" and measure.equal:
        measure.far = int(not _same_stored(a, b, rows, cols))  # float64 does not hold every value
    if measure.first_far:
        measure.first_far = (rows[measure.first_far[0]], cols[measure.first_far[1]])
    return measure


def _same_stored(a: Tensor, b: Tensor, rows: range, cols: range) -> bool:
    if isinstance(a.codec, Scalar):
        return same_bytes(a.read(rows, cols, a.codec.dtype), b.read(rows, cols, a.codec.dtype))
    ours, theirs = (ops.take(ops.take(ops.matrix(t), 0, rows), 1, cols).planes() for t in (a, b))
    if ours is None or theirs is None:
        return False
    return all(same_bytes(ours[name].array(), theirs[name].array()) for name in ours)


def _summed(a: Array, b: Array, tolerance: Tolerance, *, careful: bool = False) -> Measure:
    measure = Measure(count=a.size)
    if careful:
        a, b = a.astype(np.float64), b.astype(np.float64)
        finite_a, finite_b = np.isfinite(a), np.isfinite(b)
        unlike = (a != b) & ~(np.isnan(a) & np.isnan(b))
        measure.non_finite_a = int(np.count_nonzero(unlike & ~finite_a))
        measure.non_finite_b = int(np.count_nonzero(unlike & ~finite_b))
        a[~(finite_a & finite_b)] = b[~(finite_a & finite_b)] = 0
    d = b - a
    row_squares = np.vecdot(a, a)
    measure.aa, measure.bb = _total(row_squares), _total(rows_of_b := np.vecdot(b, b))
    measure.dd = _total(np.vecdot(d, d))
    low, high = _SAFE_IN_F32
    if not careful and not low < measure.aa + measure.bb < high:
        return _summed(a, b, tolerance, careful=True)
    measure.a, measure.d = _total(a.sum(axis=1)), _total(d.sum(axis=1))
    measure.ad = _total(np.vecdot(a, d))
    measure.max_abs = float(np.abs(d, out=d).max())
    if not measure.max_abs:
        return measure
    if tolerance.b_is_finer:
        a, b, row_squares = b, a, rows_of_b
    sizes = np.abs(a, out=a)
    if tolerance.quantized:
        peaks = sizes.max(axis=1, keepdims=True)
        typical = np.square(peaks[:, 0] / _PEAK_OVER_RMS) * a.shape[1]
        measure.peaks = _total(np.maximum(row_squares, typical))
        if tolerance.calibrated and not tolerance.gives_up_blocks:
            # The limit is above a peak, so a wild value must not set the peak itself.
            peaks = np.minimum(peaks, np.abs(b, out=b).max(axis=1, keepdims=True))
        peaks = peaks.max() if tolerance.scales_span_rows else peaks
        far = d > tolerance.of_a_peak * (peaks + tolerance.offset) + tolerance.absolute
        _mark_lost_stretches(far, sizes, d, tolerance)
    else:
        limit = np.multiply(sizes, tolerance.relative, out=sizes)
        extra = tolerance.cancellation * np.sqrt(row_squares / a.shape[1]) + tolerance.offset
        limit += (np.nan_to_num(extra, posinf=0) * tolerance.relative + tolerance.absolute)[:, None]
        far = d > limit
    if far.any():
        measure.far = int(np.count_nonzero(far))
        measure.first_far = divmod(int(far.argmax()), a.shape[1])
    return measure


def _mark_lost_stretches(far: Array, sizes: Array, errors: Array, tolerance: Tolerance) -> None:
    """A row or a block that is wrong as a whole, though none of its values is far off."""
    rows, cols = far.shape
    width = next((width for width in _STRETCHES if cols % width == 0), cols)
    width = cols if tolerance.gives_up_blocks else width
    if width < _STRETCHES[-1] // 2:
        return
    far, sizes, errors = (values.reshape(rows, -1, width) for values in (far, sizes, errors))
    squares, error_squares = np.vecdot(sizes, sizes), np.vecdot(errors, errors)
    # Small values may share their scale with larger ones.
    around = squares.mean(axis=None if tolerance.scales_span_rows else 1, keepdims=True)
    limit = tolerance.of_a_stretch**2 * np.maximum(squares, around / 4)
    limit += width * (tolerance.absolute + tolerance.relative * tolerance.offset) ** 2
    suspects = np.nonzero(error_squares > limit)
    # One sacrificed outlier can be most of a stretch.
    lost = error_squares[suspects] - np.square(errors[suspects].max(axis=1)) > limit[suspects]
    far[suspects[0][lost], suspects[1][lost]] = True


def _total(row_sums: Array) -> float:
    return float(row_sums.sum(dtype=np.float64))
