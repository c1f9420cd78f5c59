"""A transpose that moves 8 x 8 squares through vector registers."""

from collections.abc import Iterator

from refold.kernels.compiler import kernel
from refold.kernels.control import loop
from refold.kernels.lanes import shuffle
from refold.kernels.memory import Buffer
from refold.kernels.values import Value, smaller
from refold.tensors.index import Array

_SIDE = 8
_STRIP = 32  # output rows in hand: few enough for the processor to fetch ahead in each
_BAND = 32  # source rows per pass: their cache lines fill one line of each output row
_HALVES = ([0, 8, 1, 9, 2, 10, 3, 11], [4, 12, 5, 13, 6, 14, 7, 15])


def transpose_into(values: Array, out: Array) -> None:
    """Do `out[:] = values.T`. In each, a row is contiguous and rows lie whole elements apart."""
    item = values.itemsize
    # The kernel checks no bounds.
    assert out.shape == values.shape[::-1] and out.itemsize == item
    assert all(array.strides[1] == item and array.strides[0] % item == 0 for array in (values, out))
    rows, cols = (size - size % _SIDE for size in values.shape)
    _transpose(values[0], out[0], values.strides[0] // item, out.strides[0] // item, rows, cols)
    out[cols:], out[:cols, rows:] = values[:, cols:].T, values[rows:, :cols].T


@kernel
def _transpose(
    first_row: Buffer, first_out: Buffer, pitch: Value, out_pitch: Value, rows: Value, cols: Value
) -> None:
    source, out = first_row.raw, first_out.raw
    for strip in loop(0, cols, _STRIP):
        for band in loop(0, rows, _BAND):
            for col in _squares(strip, strip + _STRIP, cols):
                for row in _squares(band, band + _BAND, rows):
                    places = (source + ((row + i) * pitch + col) for i in range(_SIDE))
                    lines = [place.of(source.type, _SIDE)[0] for place in places]
                    for _ in range(3):  # three perfect shuffles of eight lines are a transpose
                        pairs = zip(lines[:4], lines[4:], strict=True)
                        lines = [shuffle(*pair, half) for pair in pairs for half in _HALVES]
                    for i, line in enumerate(lines):
                        (out + ((col + i) * out_pitch + row)).of(out.type, _SIDE)[0] = line


def _squares(start: Value, stop: Value, end: Value) -> Iterator[Value]:
    return loop(start, smaller(stop, end), _SIDE)
