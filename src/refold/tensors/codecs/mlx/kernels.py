"""The loops of MLX's types. Arrays have a row for each group, whose size `LANES` divides.

`top` is the largest code, as a float.
"""

from collections.abc import Iterator

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import Run, loop, runs
from refold.kernels.lanes import fold
from refold.kernels.memory import Buffer
from refold.kernels.small_floats import to_e2m1
from refold.kernels.values import (
    LANES,
    Value,
    Variable,
    at_least,
    floats,
    from_bits,
    ints,
    larger,
    rint,
    rint_small,
    smaller,
    to_bits,
    to_floats,
    to_ints,
    where,
)
from refold.tensors.index import Array

_LEAST_SCALE = 1e-7


def _runs_of_group(groups: Buffer, number: Value) -> Iterator[Run]:
    size = groups.shape[1]
    return map(Run, loop(number * size, (number + 1) * size, LANES))


def _to_ordered(word: Value) -> Value:
    """Map a float's bits to an integer of the same order, in which -0 is below 0, and back."""
    return word ^ -(word >> 31) >> 1


def extremes(groups: Array) -> tuple[Array, Array]:
    """Return the least and the largest float32 of each group."""
    lows, highs = np.empty((2, len(groups)), np.float32)
    _find_extremes(groups, lows, highs)
    return lows, highs


@kernel
def _find_extremes(groups: Buffer, lows: Buffer, highs: Buffer) -> None:
    for i in loop(lows.size):
        low, high = Variable(ints(0x7FFFFFFF)), Variable(ints(-0x7FFFFFFF))
        for run in _runs_of_group(groups, i):
            key = _to_ordered(to_bits(groups[run]))
            low.set(smaller(low, key))
            high.set(larger(high, key))
        lows[i] = from_bits(_to_ordered(fold(low, smaller)))
        highs[i] = from_bits(_to_ordered(fold(high, larger)))


def spanning_grids(lows: Array, highs: Array, top: float) -> tuple[Array, Array]:
    """Return scales and offsets that start at each group's peak, and have a level at zero."""
    scales, offsets = np.empty((2, len(lows)), np.float32)
    _span(lows, highs, top, scales, offsets)
    return scales, offsets


@kernel
def _span(lows: Buffer, highs: Buffer, top: Value, scales: Buffer, offsets: Buffer) -> None:
    for run in runs(lows.size):
        low, high = lows[run], highs[run]
        step, rises = at_least((high - low) / top, _LEAST_SCALE), abs(low) > abs(high)
        peak, step = where(rises, low, high), where(rises, step, -step)
        steps_to_zero = rint(peak / step)
        scales[run] = where(steps_to_zero != 0, peak / steps_to_zero, step)
        offsets[run] = where(steps_to_zero != 0, peak, 0)


def nearest_code(steps: Value, top: Value) -> Value:
    """Return it as a float. A NaN gives 0."""
    return rint_small(smaller(larger(steps, 0), top))


def affine_codes(groups: Array, scales: Array, offsets: Array, top: float) -> Array:
    codes = np.empty(groups.shape, np.uint8)
    _fill_affine_codes(groups, scales, offsets, top, codes)
    return codes


@kernel
def _fill_affine_codes(
    groups: Buffer, scales: Buffer, offsets: Buffer, top: Value, codes: Buffer
) -> None:
    for i in loop(scales.size):
        scale, offset = scales[i], offsets[i]
        for run in _runs_of_group(groups, i):
            codes[run] = to_ints(nearest_code((groups[run] - offset) / scale, top))


def e2m1_codes(steps: Array) -> Array:
    """Return the nearest codes, with ties to even. A negative value keeps its sign even at zero."""
    codes = np.empty(steps.shape, np.uint8)
    _fill_e2m1_codes(steps, codes)
    return codes


@kernel
def _fill_e2m1_codes(steps: Buffer, codes: Buffer) -> None:
    for run in runs(steps.size):
        step = steps[run]
        codes[run] = to_e2m1(step, negative=step < 0)


def decode_groups(
    codes: Array, levels: Array | None, scales: Array, offsets: Array | None
) -> Array:
    """Return `levels[code] * scale + offset`. With no levels, a code is its own value."""
    values = np.empty(codes.shape, np.float32)
    _fill_values(codes, levels, scales, offsets, values)
    return values


@kernel
def _fill_values(
    codes: Buffer, levels: Buffer | None, scales: Buffer, offsets: Buffer | None, values: Buffer
) -> None:
    for i in loop(scales.size):
        scale, offset = floats(scales[i]), floats(offsets[i]) if offsets else None
        for run in _runs_of_group(codes, i):
            scaled = (levels.gather(codes[run]) if levels else to_floats(codes[run])) * scale
            values[run] = scaled if offset is None else scaled + offset
