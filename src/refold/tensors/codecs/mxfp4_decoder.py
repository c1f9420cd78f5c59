"""The loop that decodes MXFP4.

Scale 255 means 2**128 here, as it does in transformers and ggml; the specification says NaN.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from refold.kernels.compiler import Kernel, host, once
from refold.kernels.memory import BYTE, Pointer
from refold.kernels.values import (
    INDEX,
    INT,
    LANES,
    Value,
    builder,
    from_bits,
    loop,
    shuffled,
    to_bits,
    to_floats,
    where,
)
from refold.tensors.index import Array

# Half of each scale, since 2**128 is no float32. The codes' values are doubled to match.
_HALF_SCALES = (2.0 ** (np.arange(256) - 128)).astype(np.float32)
_INTERLEAVED = [lane + side for lane in range(LANES) for side in (0, LANES)]


def decode_into(codes: Array, scales: Array, out: Array) -> None:
    """`out` is float32 or bfloat16, both of which are exact. All three are contiguous."""
    # The kernel checks no bounds.
    assert out.size == 2 * codes.nbytes == 2 * LANES * scales.nbytes
    assert codes.flags.c_contiguous and scales.flags.c_contiguous and out.flags.c_contiguous
    _kernel(out.itemsize)(codes, scales, _HALF_SCALES, out, scales.size)


@once
def _kernel(itemsize: int) -> Kernel:
    def emit(*arguments: Any) -> None:
        codes, scales, halves, out = map(Pointer, arguments[:4])
        for block in loop(Value(arguments[4])):
            half = halves[Value(builder().zext(scales[block].code, INDEX))]
            pairs = Value(builder().zext(codes[block].code, ir.VectorType(INT, LANES)))
            first, second = (to_bits(_doubled(code) * half) for code in (pairs, pairs >> 4))
            if itemsize == 2:
                out[block] = first >> 16 | second
            else:
                out[block] = Value(shuffled(first.code, second.code, _INTERLEAVED))

    words = ir.VectorType(INT, LANES * itemsize // 2)
    kinds = (ir.VectorType(BYTE, LANES), BYTE, ir.FloatType(), words)
    return Kernel(emit, [*(kind.as_pointer() for kind in kinds), INDEX], host())


def _doubled(code: Value) -> Value:
    """Twice the value of the E2M1 code in the low four bits."""
    size = code & 7
    magnitude = where(size < 2, to_bits(to_floats(size)), (size << 22) + (127 << 23))
    return from_bits(magnitude | (code & 8) << 28)
