"""One tile of a pair with a quantized side, summed up and held against its type's bounds."""

import math
from typing import NamedTuple

import numpy as np

from refold.compare.grids import ggml_grid, planes_of
from refold.compare.pair import NEVER_DECODED, Pair
from refold.compare.rounding import Slack, Tile, judge_rounding
from refold.compare.sums import SAFE_IN_F32, Measure, total, without_non_finite
from refold.compare.tolerance import Tolerance
from refold.tensors.codec import BF16, F32
from refold.tensors.codecs.ggml.types import BLOCKS
from refold.tensors.index import Array
from refold.tensors.tensor import Tensor

_PEAK_OVER_RMS = 4.0  # in a row of normally distributed values
_STRETCHES = (256, 192, 160, 128, 96, 64)  # the first that divides a row is used
_LANES = 16


class TileSums(NamedTuple):
    """Of the finer side `x`, the coarser `y`, and `d = y - x`."""

    # For each row:
    x: Array
    d: Array
    unequal: Array
    excess: Array  # above zero if a code is not the nearest; always zero for decoded values
    # For each stretch of each row:
    xx: Array
    xd: Array
    dd: Array
    peak_x: Array
    peak_d: Array


_POWERS = (1, 1, 0, 0, 2, 2, 2, 1, 1)  # how each of those grows with the values


def measure_quantized(pair: Pair, rows: range, cols: range) -> Measure:
    tolerance = pair.tolerance
    finer, coarser = (pair.b, pair.a) if tolerance.b_is_finer else (pair.a, pair.b)
    width = next((width for width in _STRETCHES if len(cols) % width == 0), len(cols))
    width = len(cols) if tolerance.gives_up_blocks else width
    x = np.ascontiguousarray(finer.read(rows, cols, (BF16 if finer.codec == BF16 else F32).dtype))
    noise = tolerance.source_noise * float(np.abs(x).max()) if tolerance.source_noise else 0.0
    sums = _sums_of_blocks(x, coarser, rows, cols, width, noise)
    suspects = np.flatnonzero(sums.excess > 0) if sums else np.arange(len(rows))
    sums = sums or _sums_of_values(x, coarser.read(rows, cols, F32.dtype), width)
    measure = Measure(count=x.size)
    cleaned: list[Array] = []
    if not SAFE_IN_F32[0] < total(sums.xx + sums.dd) < SAFE_IN_F32[1]:
        *cleaned, in_x, in_y = without_non_finite(x, coarser.read(rows, cols, F32.dtype))
        order = -1 if tolerance.b_is_finer else 1
        measure.non_finite_a, measure.non_finite_b = (in_x, in_y)[::order]
        unit = np.float64(2) ** math.frexp(max(np.abs(side).max() for side in cleaned))[1]
        ours, theirs = ((side / unit).astype(np.float32) for side in cleaned)
        sums = _sums_of_values(ours, theirs, width)
        sums = TileSums(*(s.astype(float) * unit**n for s, n in zip(sums, _POWERS, strict=True)))
    _fill(measure, sums, width, swapped=tolerance.b_is_finer)
    if not measure.max_abs:
        measure.judged = x.size
        return measure
    lost = _lost_stretches(sums, width, tolerance)
    peak_x, peak_d = (peaks.max(axis=1, keepdims=True) for peaks in (sums.peak_x, sums.peak_d))
    if lost.any() or (peak_d > _far_limits(peak_x, peak_x - peak_d, tolerance)).any():
        ours, theirs = cleaned or (x.astype(np.float32), coarser.read(rows, cols, F32.dtype))
        limits = _far_limits(peak_x, np.abs(theirs).max(axis=1, keepdims=True), tolerance)
        far = (np.abs(theirs - ours) > limits) | np.repeat(lost, width, axis=1)
        measure.far = int(np.count_nonzero(far))
        measure.first_far = divmod(int(far.argmax()), len(cols)) if measure.far else None
    # Plain rounding moves no value by more than this.
    plain = 1.25 * tolerance.relative * (sums.peak_x + tolerance.offset) + tolerance.absolute
    measure.wild = int(np.count_nonzero(sums.peak_d > 2 * plain))
    if tolerance.source_noise is not None and not measure.far:
        tile = Tile(x, coarser, rows, cols, noise)
        judge_rounding(measure, tile, suspects, np.flatnonzero((sums.peak_d > plain).any(axis=1)))
    return measure


def _sums_of_blocks(
    x: Array, coarser: Tensor, rows: range, cols: range, width: int, noise: float
) -> TileSums | None:
    from refold.compare.sum_kernels import sum_up

    name = coarser.codec.name
    grid = ggml_grid(name) if name in NEVER_DECODED else None
    planes = planes_of(coarser, rows, cols) if grid else None
    if not grid or not planes:
        return None
    terms = np.array([*grid.ends, *Slack.of(grid, noise)], np.float32)
    of_rows, of_stretches = sum_up(x, planes[BLOCKS], name, width, terms)
    return TileSums(*of_rows, *of_stretches)


def _sums_of_values(x: Array, y: Array, width: int) -> TileSums:
    from refold.compare.sum_kernels import sum_up

    if short := -width % _LANES:  # then a row is one stretch
        x, y = (np.pad(side, ((0, 0), (0, short))) for side in (x, y))
    terms = np.zeros(5, np.float32)
    of_rows, of_stretches = sum_up(x, np.ascontiguousarray(y), None, width + short, terms)
    return TileSums(*of_rows, *of_stretches)


def _fill(measure: Measure, sums: TileSums, width: int, *, swapped: bool) -> None:
    x, d, xx, xd, dd = map(total, (sums.x, sums.d, sums.xx, sums.xd, sums.dd))
    yy = max(xx + 2 * xd + dd, 0.0)
    if swapped:
        x, d, xx, yy, xd = x + d, -d, yy, xx, -xd - dd
    measure.a, measure.d, measure.aa, measure.bb, measure.ad, measure.dd = x, d, xx, yy, xd, dd
    measure.unequal, measure.max_abs = round(total(sums.unequal)), float(sums.peak_d.max())
    typical = np.square(sums.peak_x.max(axis=1) / _PEAK_OVER_RMS) * width * sums.xx.shape[1]
    measure.peaks = total(np.maximum(sums.xx.sum(axis=1), typical))


def _far_limits(peaks: Array, coarser_peaks: Array, tolerance: Tolerance) -> Array:
    """Return the largest error allowed in each row, from the peaks of both sides."""
    if tolerance.calibrated and not tolerance.gives_up_blocks:
        # The limit is above a peak, so a wild value must not set the peak itself.
        peaks = np.minimum(peaks, coarser_peaks)
    peaks = peaks.max() if tolerance.scales_span_rows else peaks
    return np.asarray(tolerance.of_a_peak * (peaks + tolerance.offset) + tolerance.absolute)


def _lost_stretches(sums: TileSums, width: int, tolerance: Tolerance) -> Array:
    """Return each row or block that is wrong as a whole, though none of its values is far off."""
    if width < _STRETCHES[-1] // 2:
        return np.zeros(sums.xx.shape, bool)
    # Small values may share their scale with larger ones.
    around = sums.xx.mean(axis=None if tolerance.scales_span_rows else 1, keepdims=True)
    limit = tolerance.of_a_stretch**2 * np.maximum(sums.xx, around / 4)
    limit += width * (tolerance.absolute + tolerance.relative * tolerance.offset) ** 2
    # One sacrificed outlier can be most of a stretch.
    return np.asarray(sums.dd - np.square(sums.peak_d) > limit)
