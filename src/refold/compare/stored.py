"""`--bytes`: where the stored bytes of two tensors of one type and shape differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from refold.basics.threads import ordered_map
from refold.compare.measure import same_bytes
from refold.compare.pair import Pair, Workers, tiles_of
from refold.tensors.leaves import stored_bytes
from refold.tensors.tensor import Tensor

_Task = tuple[int, int, Tensor, Tensor, range, range]  # pair, where the plane starts, planes, tile


@dataclass
class DifferingBytes:
    count: int
    first_offset: int  # within the tensor; planes count one after the other


def differing_bytes(pairs: Sequence[Pair], workers: Workers) -> dict[str, DifferingBytes]:
    planes = [_planes(pair) for pair in pairs]
    done, everything = 0, sum(_size(a) for pair in planes for a, _ in pair)
    found: dict[str, DifferingBytes] = {}
    for number, size, tile in ordered_map(_compare, _tasks(planes), workers.threads):
        if tile:
            total = found.setdefault(pairs[number].name, DifferingBytes(0, tile.first_offset))
            total.count += tile.count
            total.first_offset = min(total.first_offset, tile.first_offset)
        if workers.progress:
            workers.progress(done := done + size, everything)
    return found


def _planes(pair: Pair) -> list[tuple[Tensor, Tensor]]:
    ours, theirs = pair.a.planes(), pair.b.planes()
    if ours is None or theirs is None:
        return [(pair.a, pair.b)]
    return [(ours[name], theirs[name]) for name in ours]


def _size(tensor: Tensor) -> int:
    return stored_bytes(tensor.shape, tensor.codec)


def _tasks(planes: list[list[tuple[Tensor, Tensor]]]) -> Iterator[_Task]:
    for number, pair in enumerate(planes):
        start = 0
        for a, b in pair:
            yield from ((number, start, a, b, *tile) for tile in tiles_of(a, b))
            start += _size(a)


def _compare(task: _Task) -> tuple[int, int, DifferingBytes | None]:
    number, start, a, b, rows, cols = task
    dtype = a.codec.value_type
    x, y = (np.ascontiguousarray(side.read(rows, cols, dtype)) for side in (a, b))
    if same_bytes(x, y):
        return number, x.nbytes, None
    unlike = x.view(np.uint8) != y.view(np.uint8)
    row, byte = divmod(int(unlike.argmax()), unlike.shape[1])
    offset = start + (rows[row] * a.cols + cols.start) * dtype.itemsize + byte
    return number, x.nbytes, DifferingBytes(int(np.count_nonzero(unlike)), offset)
