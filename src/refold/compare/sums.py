"""How two copies of a tensor differ, as sums that add up over tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

import numpy as np

from refold.compare.tolerance import Tolerance
from refold.tensors.index import Array

Place = tuple[int, int]  # row, column
SAFE_IN_F32 = (1e-24, 1e30)  # sums of squares; beyond these, float32 underflows or overflows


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
    unequal: int = 0
    max_abs: float = 0.0
    first_far: Place | None = None
    # Of a quantized tensor, in values unless it says otherwise:
    wild: int = 0  # stretches with a value further off than plain rounding could make it
    judged: int = 0  # judged by their own block
    refitted: int = 0  # in groups whose codes keep the order, but suit another scale
    misrounded: int = 0
    first_misrounded: Place | None = None

    def add(self, other: Measure) -> None:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.max_abs = max(self.max_abs, other.max_abs)
        for name in _PLACES:
            places = (getattr(self, name), getattr(other, name))
            setattr(self, name, min(filter(None, places), default=None))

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
            self.rms(self.dd) <= math.hypot(allowed, tolerance.drift * self.rms(self.aa))
            and self.rms(max(self.scale_share, self.offset_share)) <= trend
        )


_PLACES = ("first_far", "first_misrounded")
_SUMS = [field.name for field in fields(Measure) if field.name not in ("max_abs", *_PLACES)]


def total(sums: Array) -> float:
    return float(sums.sum(dtype=np.float64))


def without_non_finite(a: Array, b: Array) -> tuple[Array, Array, int, int]:
    """Return both in float64, zeroed where either is not finite, and each one's own such count."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    finite_a, finite_b = np.isfinite(a), np.isfinite(b)
    unlike = (a != b) & ~(np.isnan(a) & np.isnan(b))
    a[~(finite_a & finite_b)] = b[~(finite_a & finite_b)] = 0
    only_a, only_b = (int(np.count_nonzero(unlike & ~finite)) for finite in (finite_a, finite_b))
    return a, b, only_a, only_b
