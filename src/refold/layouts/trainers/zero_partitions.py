"""How ZeRO cuts parameters among ranks, undone without reading a value."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from refold.basics.errors import RefoldError
from refold.storage.joined import join_blobs
from refold.tensors.leaves import Stored, Zeros
from refold.tensors.tensor import Shape, Tensor

Shapes = Mapping[str, Shape]


class _Vector:
    """Flat tensors end to end."""

    def __init__(self, parts: Sequence[object]) -> None:
        self.parts = [p for p in parts if isinstance(p, Stored) and p.pitch == p.cols]
        if len(self.parts) < len(parts) or len({part.codec for part in self.parts}) != 1:
            raise ValueError("not flat tensors of one type")
        self.starts = [0, *accumulate(part.size for part in self.parts)]
        self.size, self.codec = self.starts[-1], self.parts[0].codec

    def pieces(self, start: int, count: int) -> Iterator[Stored]:
        """Yield what each part holds of this run of elements."""
        width = self.codec.dtype.itemsize
        while count:
            number = bisect_right(self.starts, start) - 1
            size = min(count, self.starts[number + 1] - start)
            blob = self.parts[number].blob.part((start - self.starts[number]) * width, size * width)
            yield Stored(blob, (size,), self.codec)
            start, count = start + size, count - size

    def tensor(self, start: int, shape: Shape) -> Tensor:
        blobs = [piece.blob for piece in self.pieces(start, math.prod(shape))]
        if not blobs:
            return Zeros(shape, self.codec)
        return Stored(join_blobs(blobs, blobs[0].name), shape, self.codec)


def from_cut_groups(
    groups: Sequence[Shapes],
    ranks: Sequence[Sequence[object]],
    paddings: Sequence[Sequence[int]] | None,
    where: str,
) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters of stages 1 and 2, where each rank has one run of each group."""
    for number, (shapes, runs) in enumerate(zip(groups, zip(*ranks, strict=True), strict=True)):
        vector = _Vector(runs)
        gaps = paddings[number] if paddings else [0] * len(shapes)
        sizes = [math.prod(s) + gap for s, gap in zip(shapes.values(), gaps, strict=True)]
        *starts, end = (0, *accumulate(sizes))
        alignment = 2 * len(ranks)  # up to which a group may be padded
        if -end // alignment != -vector.size // alignment:
            raise _misfit(where, vector.size, end)
        for (name, shape), start in zip(shapes.items(), starts, strict=True):
            yield name, vector.tensor(start, shape)


def from_cut_parameters(
    shapes: Shapes, ranks: Sequence[Sequence[object]], where: str
) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters of stage 3, where each rank has an equal, padded share of each."""
    vectors = [_Vector(groups) for groups in ranks]
    shares = [-(-math.prod(shape) // len(ranks)) for shape in shapes.values()]
    *starts, end = (0, *accumulate(shares))
    if odd := [vector.size for vector in vectors if vector.size != end]:
        raise _misfit(where, odd[0], end)
    for (name, shape), start, share in zip(shapes.items(), starts, shares, strict=True):
        pieces = [piece for vector in vectors for piece in vector.pieces(start, share)]
        yield name, _Vector(pieces or vectors[0].parts).tensor(0, shape)


def _misfit(where: str, held: int, needed: int) -> RefoldError:
    return RefoldError(
        f"{where}: the ranks' files hold {held:,} values where the parameters take {needed:,}. "
        "They may come from different checkpoints."
    )
