"""A transpose that moves 8 x 8 squares through vector registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from refold.jit import kernel
from refold.lazy.index import Array

_SIDE = 8
_BAND = 32  # source rows per pass: their cache lines fill one line of each output row


def _square_signature(context: Any, source: Any, out: Any, row: Any, col: Any) -> Any:
    """`out[col:col+8, row:row+8] = source[row:row+8, col:col+8].T`, which numba leaves scalar."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(context.get_data_type(source.dtype), _SIDE)

        def line(which: int, row: Any, col: Any, step: int) -> Any:
            array = context.make_array(signature.args[which])(context, builder, arguments[which])
            width = builder.extract_value(array.shape, 1)
            start = builder.add(builder.mul(builder.add(row, row.type(step)), width), col)
            return builder.bitcast(builder.gep(array.data, [start]), vector.as_pointer())

        row, col = arguments[2:]
        lines = [builder.load(line(0, row, col, step), align=1) for step in range(_SIDE)]
        lanes = ir.VectorType(ir.IntType(32), _SIDE)
        halves = [lanes([0, 8, 1, 9, 2, 10, 3, 11]), lanes([4, 12, 5, 13, 6, 14, 7, 15])]
        for _ in range(3):  # three perfect shuffles of eight lines are a transpose
            lines = [
                builder.shuffle_vector(lines[i], lines[i + 4], half)
                for i in range(4)
                for half in halves
            ]
        for step, values in enumerate(lines):
            builder.store(values, line(1, col, row, step), align=1)

    return types.void(source, out, types.intp, types.intp), generate


_transpose_square: Any = intrinsic(_square_signature)


@kernel
def transpose_into(source: Array, out: Array) -> None:
    """Both arrays are contiguous."""
    rows, cols = source.shape
    whole_rows, whole_cols = rows - rows % _SIDE, cols - cols % _SIDE
    for strip in range(0, whole_cols, 256):
        for band in range(0, whole_rows, _BAND):
            for col in range(strip, min(strip + 256, whole_cols), _SIDE):
                for row in range(band, min(band + _BAND, whole_rows), _SIDE):
                    _transpose_square(source, out, row, col)
    for row in range(rows):
        for col in range(whole_cols if row < whole_rows else 0, cols):
            out[col, row] = source[row, col]
