"""What a field's bits stand for. Arrays have one row for each block."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from refold.tensors.arrays import bits
from refold.tensors.codec import F32, I8, I16, Scalar
from refold.tensors.index import Array


class Meaning(ABC):
    one_to_one = True  # whether every pattern of bits has a storable value of its own

    @property
    def codec(self) -> Scalar:
        return I8

    @property
    @abstractmethod
    def allowed(self) -> str:
        """What can be stored, for an error message."""

    def count(self, raw_count: int) -> int:
        """Return how many values so many raw elements hold."""
        return raw_count

    @abstractmethod
    def values(self, raw: Array) -> Array: ...

    @abstractmethod
    def raw(self, values: Array) -> Array:
        """Return the bits for numbers of any type. They are valid even for unstorable ones."""

    def unstorable(self, values: Array, raw: Array) -> Array:
        """Return where `raw` does not stand for `values`."""
        return np.asarray(self.values(raw) != values)


@dataclass(frozen=True)
class Integers(Meaning):
    """The bits count from `low` in steps of `step`."""

    low: int
    high: int
    step: int = 1

    @property
    def codec(self) -> Scalar:
        return I8 if self.high < 128 else I16  # never U8, which torch takes for a mask

    @property
    def allowed(self) -> str:
        return f"{'whole' if self.step == 1 else 'odd'} numbers from {self.low} to {self.high}"

    def values(self, raw: Array) -> Array:
        same_size = raw.itemsize == self.codec.dtype.itemsize
        values = raw.view(self.codec.dtype) if same_size else raw.astype(self.codec.dtype)
        values = values * self.step if self.step > 1 else values
        return values + self.low if self.low else values

    def raw(self, values: Array) -> Array:
        top = (self.high - self.low) // self.step
        numbers = values.astype(self.codec.dtype, copy=False)
        raw = bits(numbers - self.low if self.low else numbers)
        raw = raw // self.step if self.step > 1 else raw
        raw = raw if raw.max() <= top else np.minimum(raw, top)
        return raw.astype(np.uint8 if top < 256 else np.uint16, copy=False)


class TwoBitTernary(Integers):
    """The fourth pattern of two bits decodes as 2, but it is not ternary."""

    one_to_one = False


class SignedBytes(Meaning):
    allowed = "whole numbers from -128 to 127"

    def values(self, raw: Array) -> Array:
        return raw.view(np.int8)

    def raw(self, values: Array) -> Array:
        return values.astype(np.int8, copy=False).view(np.uint8)


@dataclass(frozen=True)
class Signs(Meaning):
    """Eight to a raw element. With `even`, the last is not stored: it makes the count even."""

    even: bool = False
    set_bit: int = -1

    @property
    def allowed(self) -> str:
        return "-1 and +1" + (", with an even number of -1 in each run of 8" if self.even else "")

    def count(self, raw_count: int) -> int:
        return 8 * raw_count

    def values(self, raw: Array) -> Array:
        raw = raw | np.bitwise_count(raw) << 7 if self.even else raw
        flags = np.unpackbits(raw.ravel(), bitorder="little").view(np.int8).reshape(len(raw), -1)
        return flags * np.int8(2 * self.set_bit) - np.int8(self.set_bit)

    def raw(self, values: Array) -> Array:
        raw = np.packbits((values == self.set_bit).ravel(), bitorder="little")
        return (raw & 0x7F if self.even else raw).reshape(len(values), -1)


@dataclass(frozen=True)
class Trits(Meaning):
    """A byte is a fraction of 256, whose first digits in base 3 are codes.

    Each group is (bytes, digits): it holds the first digit of every byte, then the second.
    """

    groups: tuple[tuple[int, int], ...]
    one_to_one = False
    allowed = "whole numbers from -1 to 1"

    def count(self, raw_count: int) -> int:
        return sum(size * digits for size, digits in self.groups)

    def values(self, raw: Array) -> Array:
        ends = np.cumsum([size for size, _ in self.groups])
        parts = np.split(raw, ends[:-1], axis=1)
        fractions = np.hstack(
            [
                part * np.uint8(3**digit)
                for part, (_, digits) in zip(parts, self.groups, strict=True)
                for digit in range(digits)
            ]
        )
        return np.asarray((fractions > 170).view(np.int8) - (fractions < 86).view(np.int8))

    def raw(self, values: Array) -> Array:
        trits = (values >= 0).astype(np.uint16) + (values > 0)
        numbers, start = [], 0
        for size, digits in self.groups:
            group = trits[:, start : (start := start + size * digits)].reshape(-1, digits, size)
            numbers.append(sum(group[:, digit] * 3 ** (4 - digit) for digit in range(digits)))
        return np.asarray((np.hstack(numbers) * 256 + 242) // 243, np.uint8)


@dataclass(frozen=True)
class Halves(Meaning):
    """An f16, or its negative. Other floats are rounded."""

    sign: int = 1
    one_to_one = False
    codec = F32
    allowed = "finite numbers up to 65504 in size"

    def values(self, raw: Array) -> Array:
        return raw.view(np.float16).astype(np.float32) * np.float32(self.sign)

    def raw(self, values: Array) -> Array:
        raw = values.astype(np.float16).view(np.uint16)
        return raw if self.sign > 0 else raw ^ np.uint16(0x8000)

    def unstorable(self, values: Array, raw: Array) -> Array:
        return np.asarray(raw & 0x7C00 == 0x7C00)


@dataclass(frozen=True, eq=False)
class ByteFloats(Meaning):
    """A float of one byte. These are too coarse to round to behind a user's back."""

    table: Array  # the value of each byte
    storable: int  # the first so many, which rise
    description: str
    one_to_one = False
    codec = F32

    @property
    def allowed(self) -> str:
        return self.description

    def values(self, raw: Array) -> Array:
        return np.asarray(self.table[raw])

    def raw(self, values: Array) -> Array:
        return np.searchsorted(self.table[: self.storable - 1], values).astype(np.uint8)
