"""The CRC-32 of a whole from those of its pieces, so that tiles can be summed in any order."""

from functools import lru_cache

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # polynomials are reflected: the highest bit is the constant term


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in range(32):
        if a & (_ONE >> bit):
            product ^= b
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return product


@lru_cache(maxsize=1024)
def _shift(size: int) -> int:
    """Return x to the power of 8 * size."""
    result, square = _ONE, _ONE >> 8
    while size:
        if size & 1:
            result = _multiply(result, square)
        square, size = _multiply(square, square), size >> 1
    return result


def append_crc(first: int, second: int, second_size: int) -> int:
    return (_multiply(_shift(second_size), first) if first else 0) ^ second
