"""Between float32 and the bits of narrower floats, which lie in the low bits of an int32.

Rounding is to the nearest, with ties to even.
"""

from refold.kernels.values import (
    Value,
    at_most,
    from_bits,
    larger,
    to_bits,
    to_floats,
    where,
)

_SIZE, _INFINITY = 0x7FFFFFFF, 0x7F800000


def _round_size(size: Value, mantissa_bits: int, bias: int) -> Value:
    """Return the exponent and mantissa of a float that is not negative and does not overflow."""
    word, dropped = to_bits(size), 23 - mantissa_bits
    odd = word >> dropped & 1
    normal = word + ((1 << dropped - 1) - 1 - (127 - bias << 23)) + odd >> dropped
    # Adding this power of two leaves the multiple of the least subnormal in the low bits.
    power = dropped + 1 - bias
    subnormal = to_bits(size + 2.0**power) - (127 + power << 23)
    return where(size < 2.0 ** (1 - bias), subnormal, normal)


def to_bf16(value: Value) -> Value:
    """Return the bits. A NaN keeps the high bits of its payload, and becomes quiet."""
    word = to_bits(value)
    return where(value != value, word | 0x400000, word + 0x7FFF + (word >> 16 & 1)) >> 16


def from_bf16(word: Value) -> Value:
    return from_bits(word << 16)


def to_f16(value: Value) -> Value:
    """Return the bits. A NaN keeps only its sign."""
    word = to_bits(value)
    code = _round_size(at_most(abs(value), 2.0**16), 10, 15)
    return where(word & _SIZE > _INFINITY, 0x7E00, code) | word >> 16 & 0x8000


def from_f16(word: Value) -> Value:
    size = word & 0x7FFF
    normal = (size << 13) + where(size >= 0x7C00, 0x70000000, 0x38000000)
    subnormal = to_bits(to_floats(size) * 2.0**-24)
    return from_bits(where(size < 0x400, subnormal, normal) | (word & 0x8000) << 16)


def to_e4m3(value: Value) -> Value:
    """Return the bits of a value that rounds to 448 or less in size."""
    return _round_size(abs(value), 3, 7) | to_bits(value) >> 24 & 0x80


def to_e2m1(value: Value, negative: Value) -> Value:
    """Return the bits, with this sign, as formats differ on that of a zero. A NaN gives 0."""
    code = _round_size(at_most(larger(abs(value), 0), 6), 1, 1)
    return code | where(negative, 8, 0)
