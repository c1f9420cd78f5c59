"""Reading every value of both sides, and summing up how they differ."""

import math
from collections.abc import Sequence

import numpy as np

from refold.basics.threads import ordered_map
from refold.compare.pair import Pair, Workers, tiles_of
from refold.compare.quantized_tiles import measure_quantized
from refold.compare.sums import SAFE_IN_F32, Measure, total, without_non_finite
from refold.compare.tolerance import Tolerance
from refold.tensors import ops
from refold.tensors.codec import F32, F64, DType, Scalar
from refold.tensors.index import Array, Index
from refold.tensors.packed import size_in_bytes
from refold.tensors.tensor import Tensor

_BYTES_FOR_A_VALUE = 12  # both sides and their difference, as float32


def measure_all(pairs: Sequence[Pair], workers: Workers) -> list[Measure]:
    """Measure each pair, whose two tensors have one shape."""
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
    for number, count, measure in ordered_map(work, tasks, workers.threads, memory=_memory):
        if measure:
            totals[number].add(measure)
        if workers.progress:
            done += sizes[number] * count / pairs[number].a.size
            workers.progress(round(done), everything)


def _memory(task: tuple[int, range, range]) -> int:
    return len(task[1]) * len(task[2]) * _BYTES_FOR_A_VALUE


def same_bytes(a: Array, b: Array) -> bool:
    x, y = (np.ascontiguousarray(side).reshape(-1).view(np.uint8) for side in (a, b))
    word = f"u{math.gcd(x.size, 8)}"
    return bool((x.view(word) == y.view(word)).all())


def working_type(a: Tensor, b: Tensor) -> DType:
    """Return a float type that holds the values of both."""
    types = (a.codec.value_type, b.codec.value_type)
    return F32.dtype if all(t.itemsize <= 2 or t == F32.dtype for t in types) else F64.dtype


def values_of(tensor: Tensor, rows: Index, cols: Index, dtype: DType) -> Array:
    """Read a tile, with a complex number as the sum of its parts."""
    if tensor.codec.value_type.kind != "c":
        return tensor.read(rows, cols, dtype)
    values = tensor.read(rows, cols, tensor.codec.value_type)
    return np.asarray(values.real + values.imag, dtype)


def _tile(pair: Pair, rows: range, cols: range, skip_copies: bool) -> Measure | None:
    """Measure one tile; None if the two sides hold the same bytes."""
    a, b = pair.a, pair.b
    one_type = a.codec == b.codec
    if skip_copies and one_type and (a is b or _same_stored(a, b, rows, cols)):
        return None
    with np.errstate(all="ignore"):
        if pair.tolerance.quantized:
            measure = measure_quantized(pair, rows, cols)
        else:
            dtype = working_type(a, b)
            x, y = (np.ascontiguousarray(values_of(side, rows, cols, dtype)) for side in (a, b))
            measure = _measure_floats(x, y, pair.tolerance)
    if one_type and a.codec.value_type.kind in "iuc" and measure.equal:
        measure.far = int(not _same_stored(a, b, rows, cols))  # float64 does not hold every value
    measure.first_far, measure.first_misrounded = (
        place and (rows[place[0]], cols[place[1]])
        for place in (measure.first_far, measure.first_misrounded)
    )
    return measure


def _same_stored(a: Tensor, b: Tensor, rows: range, cols: range) -> bool:
    if isinstance(a.codec, Scalar):
        return same_bytes(a.read(rows, cols, a.codec.dtype), b.read(rows, cols, a.codec.dtype))
    ours, theirs = (ops.take(ops.take(ops.matrix(t), 0, rows), 1, cols).planes() for t in (a, b))
    if ours is None or theirs is None:
        return False
    return all(same_bytes(ours[name].array(), theirs[name].array()) for name in ours)


def _measure_floats(a: Array, b: Array, tolerance: Tolerance, *, careful: bool = False) -> Measure:
    measure = Measure(count=a.size)
    if careful:
        a, b, measure.non_finite_a, measure.non_finite_b = without_non_finite(a, b)
    d = b - a
    row_squares = np.vecdot(a, a)
    measure.aa, measure.bb = total(row_squares), total(rows_of_b := np.vecdot(b, b))
    measure.dd = total(np.vecdot(d, d))
    low, high = SAFE_IN_F32
    if not careful and not low < measure.aa + measure.bb < high:
        return _measure_floats(a, b, tolerance, careful=True)
    measure.a, measure.d = total(a.sum(axis=1)), total(d.sum(axis=1))
    measure.ad = total(np.vecdot(a, d))
    measure.max_abs = float(np.abs(d, out=d).max())
    if not measure.max_abs:
        return measure
    measure.unequal = int(np.count_nonzero(d != 0))
    if tolerance.b_is_finer:
        a, row_squares = b, rows_of_b
    limit = np.multiply(np.abs(a, out=a), tolerance.relative, out=a)
    extra = tolerance.cancellation * np.sqrt(row_squares / a.shape[1]) + tolerance.offset
    limit += (np.nan_to_num(extra, posinf=0) * tolerance.relative + tolerance.absolute)[:, None]
    far = d > limit
    if far.any():
        measure.far = int(np.count_nonzero(far))
        measure.first_far = divmod(int(far.argmax()), a.shape[1])
    return measure
