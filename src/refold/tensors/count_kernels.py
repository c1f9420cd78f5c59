"""The loop that counts the floats at either end of a type's range."""

from operator import add

from refold.kernels.compiler import kernel
from refold.kernels.control import index, loop
from refold.kernels.lanes import fold
from refold.kernels.memory import Buffer
from refold.kernels.values import Value, Variable, as_type, smaller, widen
from refold.tensors.index import Array

_WIDTH = 32
_STRETCH = 2**15 * _WIDTH  # short enough for 16-bit counters, which fill a vector as the words do


def count_zeros_and_not_finite(words: Array, infinity: int) -> tuple[int, int]:
    """Count in a contiguous vector of the bits of floats, among which `infinity` is one."""
    whole = len(words) - len(words) % _WIDTH
    zeros, not_finite = _count(words[:whole], infinity=infinity)
    rest = words[whole:]
    return zeros + int((rest << 1 == 0).sum()), not_finite + int((~rest & infinity == 0).sum())


@kernel
def _count(words: Buffer, *, infinity: int) -> tuple[Value, ...]:
    lanes, totals = words.raw.of(words.raw.type, _WIDTH), (Variable(index(0)), Variable(index(0)))
    for start in loop(0, words.size, _STRETCH):
        zeros, not_finite = (Variable(as_type(0, lanes.type)) for _ in totals)
        for i in loop(start // _WIDTH, smaller(start + _STRETCH, words.size) // _WIDTH):
            zeros.set(zeros + 1, only=lanes[i] << 1 == 0)
            not_finite.set(not_finite + 1, only=lanes[i] & infinity == infinity)
        for so_far, counts in zip(totals, (zeros, not_finite), strict=True):
            so_far += index(fold(widen(counts), add))
    return totals
