"""Symmetric round-to-nearest types: integers or FP8, with a scale for each group of weights.

The arithmetic is that of compressed-tensors, step for step, so that the bytes are the same. That
library works in the model's float type, and so rounds each quotient twice.
"""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from refold.tensors import tally
from refold.tensors.arrays import cast
from refold.tensors.codec import F8_E4M3, F32, I8, I32, WHOLE, BlockCodec, Plane, Scalar
from refold.tensors.codecs.scaled import Block, integer_codec
from refold.tensors.computed import CHUNK
from refold.tensors.index import Array
from refold.tensors.tensor import Tensor, tiles

CODES, SCALES = "codes", "scales"


class Levels(NamedTuple):
    """What the codes of a type stand for, and how they are stored."""

    name: str
    error: float
    width: int  # bits
    reach: float  # the code that a group's largest magnitude is scaled to
    stored: Scalar  # I32 holds several codes, each offset by half their range

    @property
    def is_integer(self) -> bool:
        return self.name.startswith("INT")


FP8 = Levels("FP8_E4M3", F8_E4M3.error, 8, 448, F8_E4M3)
PACKED_INT4 = Levels("INT4", integer_codec("INT", 4).error, 4, 7.5, I32)
PACKED_INT8 = Levels("INT8", integer_codec("INT", 8).error, 8, 127.5, I32)
INT8 = PACKED_INT8._replace(stored=I8)


class SharedPeak:
    """The largest magnitude in some tensors. It is found once, when a tile first needs it."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors, self._lock = tensors, threading.Lock()
        self._value: Array | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedPeak, self._tensors

    def value(self) -> Array:
        with self._lock, tally.counting():  # the reading that encodes them does the counting
            if self._value is None:
                peaks = (
                    np.abs(tensor.read(rows, cols, F32.dtype)).max()
                    for tensor in self._tensors
                    for rows, cols in tiles(tensor.rows, tensor.cols, CHUNK)
                )
                self._value = np.array([max(peaks)], np.float32)
            return self._value


@dataclass(frozen=True, eq=False)
class Nearest(BlockCodec):
    """A type that is only written. A release's reader decodes it."""

    levels: Levels
    arithmetic: Scalar  # the float type of the quotients
    peak: SharedPeak | None = None  # if one scale serves the whole matrix
    powers_of_two: bool = False

    @property
    def uses_importance(self) -> bool:
        return self.levels.is_integer and self.peak is None

    def fits(self, cols: int) -> bool:
        return self.planes[SCALES].block[0] > 1 or super().fits(cols)  # tall blocks may end short

    def overflows(self, encoded: Array, plane: str) -> int:
        return super().overflows(encoded, plane) if plane == SCALES else 0

    def encode(self, values: Array, plane: str) -> Array:
        return self._plane(values, self.scales(values), plane)

    def encode_weighted(self, values: Array, plane: str, importance: Array) -> Array:
        from refold.tensors.codecs.nearest_kernels import search_scales

        plain, precision = self.scales(values), self.planes[SCALES].codec.dtype
        scales = search_scales(values, importance, plain, self.levels.width, precision)
        return self._plane(values, scales, plane)

    def scales(self, values: Array) -> Array:
        """Return the scales as they are stored, in float32."""
        stored = self.planes[SCALES].codec
        peaks = (
            np.tile(self.peak.value(), (len(values), 1)) if self.peak else self.group_peaks(values)
        )
        scales = peaks / np.float32(self.levels.reach)
        if self.powers_of_two:
            fractions, exponents = np.frexp(scales)
            scales = np.ldexp(np.ceil(fractions), np.maximum(exponents - (fractions == 0.5), -126))
        scales = np.where(scales == 0, scales, round_to(scales, stored))  # E8M0 has no zero
        least = ml_dtypes.finfo(stored.dtype).eps  # type: ignore[no-untyped-call]
        return np.where(scales == 0, np.float32(least), scales)

    def divisors(self, scales: Array) -> Array:
        return scales

    def group_peaks(self, values: Array) -> Array:
        from refold.tensors.codecs.fp8_kernels import block_peaks

        return block_peaks(values, *self._group(values))

    def _group(self, values: Array) -> Block:
        down, across = self.planes[SCALES].block
        return down, across or values.shape[1]

    def _plane(self, values: Array, scales: Array, plane: str) -> Array:
        from refold.tensors.codecs.field_streams import pack_fields
        from refold.tensors.codecs.nearest_kernels import fill_codes

        levels = self.levels
        if plane == SCALES:
            return cast(scales, self.planes[SCALES].codec.dtype)
        codes = np.empty(values.shape, np.uint8)
        fill_codes(
            values,
            self.divisors(scales),
            *self._group(values),
            codes,
            precision=self.arithmetic.dtype,
            is_integer=levels.is_integer,
            width=levels.width,
            offset=2 ** (levels.width - 1) if levels.stored == I32 else 0,
        )
        return pack_fields(codes, levels.width).reshape(len(values), -1).view(levels.stored.dtype)


def round_to(values: Array, codec: Scalar) -> Array:
    """Return float32 values that `codec` holds exactly."""
    return cast(cast(values, codec.dtype), F32.dtype)


def planes_of(levels: Levels, group: Block, scales: Scalar) -> dict[str, Plane]:
    in_a_word = 8 * levels.stored.dtype.itemsize // levels.width
    return {CODES: Plane(levels.stored, (1, in_a_word)), SCALES: Plane(scales, group)}


def nearest(
    levels: Levels,
    group: Block,
    scales: Scalar,
    *,
    arithmetic: Scalar | None = None,
    peak: SharedPeak | None = None,
    powers_of_two: bool = False,
) -> Nearest:
    """Return the type with a scale for each `group`, or with one for all that `peak` covers."""
    planes = planes_of(levels, (1, WHOLE) if peak else group, scales)
    work = arithmetic or scales
    return Nearest(levels.name, levels.error, planes, levels, work, peak, powers_of_two)
