"""A transpose that moves 8 x 8 squares through vector registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from refold.jit import kernel
from refold.lazy.index import Array

_SIDE = 8
_STRIP = 32  # output rows in hand: few enough for the processor to fetch ahead in each
_BAND = 32  # source rows per pass: their cache lines fill one line of each output row


def _square_signature(
    context: Any, source: Any, start: Any, pitch: Any, out: Any, out_start: Any, out_pitch: Any
) -> Any:
    """Transpose the square that begins at `start` into `out`, which numba would leave scalar."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(context.get_data_type(source.dtype), _SIDE)

        def line(which: int, step: int) -> Any:
            memory, start, pitch = arguments[which : which + 3]
            array = context.make_array(signature.args[which])(context, builder, memory)
            place = builder.add(start, builder.mul(pitch, pitch.type(step)))
            return builder.bitcast(builder.gep(array.data, [place]), vector.as_pointer())

        lines = [builder.load(line(0, step), align=1) for step in range(_SIDE)]
        lanes = ir.VectorType(ir.IntType(32), _SIDE)
        halves = [lanes([0, 8, 1, 9, 2, 10, 3, 11]), lanes([4, 12, 5, 13, 6, 14, 7, 15])]
        for _ in range(3):  # three perfect shuffles of eight lines are a transpose
            lines = [
                builder.shuffle_vector(lines[i], lines[i + 4], half)
                for i in range(4)
                for half in halves
            ]
        for step, values in enumerate(lines):
            builder.store(values, line(3, step), align=1)

    return types.void(source, types.intp, types.intp, out, types.intp, types.intp), generate


_transpose_square: Any = intrinsic(_square_signature)


@kernel
def transpose_into(
    source: Array, pitch: int, out: Array, out_pitch: int, rows: int, cols: int
) -> None:
    """Each array is a vector that holds a matrix, whose rows lie a pitch apart."""
    whole_rows, whole_cols = rows - rows % _SIDE, cols - cols % _SIDE
    for strip in range(0, whole_cols, _STRIP):
        for band in range(0, whole_rows, _BAND):
            for col in range(strip, min(strip + _STRIP, whole_cols), _SIDE):
                for row in range(band, min(band + _BAND, whole_rows), _SIDE):
                    start, out_start = row * pitch + col, col * out_pitch + row
                    _transpose_square(source, start, pitch, out, out_start, out_pitch)
    for row in range(rows):
        for col in range(whole_cols if row < whole_rows else 0, cols):
            out[col * out_pitch + row] = source[row * pitch + col]
