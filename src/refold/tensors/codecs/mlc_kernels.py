"""The loops of MLC's group quantization. A word holds `32 // width` codes, and a group four words.

With `in_f16`, each step rounds to float16, as MLC's does.
"""

from functools import reduce
from operator import or_

from refold.kernels.compiler import kernel
from refold.kernels.control import Run, loop, runs
from refold.kernels.memory import Buffer
from refold.kernels.values import (
    LANES,
    Value,
    from_bits,
    ints,
    larger,
    listed,
    rint_small,
    smaller,
    to_bits,
    to_floats,
    to_ints,
    where,
)

_LEAST_NORMAL_HALF = 0x38800000  # the bits of 2**-14 as a float32
_HALF_OVERFLOW = 65520  # the least value that rounds to infinity


def _to_half_precision(value: Value) -> Value:
    """Round to float16's 11 bits, by adding and removing 1.5 * 2**13 times the power of two."""
    large = from_bits(larger(to_bits(value) & 0x7F800000, _LEAST_NORMAL_HALF)) * (1.5 * 2**13)
    return value + large - large


def _zero_code(width: int) -> int:
    return (1 << width - 1) - 1


@kernel
def peaks_to_scales(peaks: Buffer, *, width: int, in_f16: bool) -> None:
    """Replace each group's largest magnitude by its scale."""
    for run in runs(peaks.size):
        peak = peaks[run]
        if in_f16:
            scale = _to_half_precision(_to_half_precision(peak) / _zero_code(width))
            peaks[run] = where(peak < _HALF_OVERFLOW, scale, float("inf"))
        else:
            peaks[run] = peak / _zero_code(width)


@kernel
def fill_codes(groups: Buffer, scales: Buffer, codes: Buffer, *, width: int, in_f16: bool) -> None:
    zero, round_step = _zero_code(width), _to_half_precision if in_f16 else lambda value: value
    size = 32 // width * 4
    for group in loop(scales.size):
        for start in range(0, size, LANES):
            run = Run(group * size + start, min(LANES, size - start))
            steps = round_step(groups[run]) / scales[group]
            steps = smaller(larger(steps, -zero), zero)  # 0 / 0 gives the lowest code, as in MLC
            codes[run] = to_ints(rint_small(round_step(round_step(steps) + zero)))


@kernel
def pack_threes(codes: Buffer, words: Buffer) -> None:
    for i in loop(words.size):
        words[i] = reduce(or_, (codes[10 * i + k] << 3 * k for k in range(10)))


@kernel
def fill_values(words: Buffer, scales: Buffer, values: Buffer, *, width: int) -> None:
    count = 32 // width
    for i in loop(words.size):
        codes = ints(words[i], count) >> listed(range(0, count * width, width)) & (1 << width) - 1
        values[Run(i * count, count)] = to_floats(codes - _zero_code(width)) * scales[i >> 2]
