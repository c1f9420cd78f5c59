"""One tensor as two checkpoints have it."""

from collections.abc import Iterator
from dataclasses import dataclass

from refold.basics.threads import Progress
from refold.compare.tolerance import Tolerance
from refold.model.roles import Key
from refold.model.traits import Trait
from refold.tensors.tensor import Tensor, tiles

TILE = 2**19  # values; both sides' tiles fit in a core's cache
_SQUARE = 1024
# The types that a kernel sums up from their blocks: their levels are consecutive whole numbers.
NEVER_DECODED = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")


@dataclass(frozen=True, slots=True)
class Pair:
    name: str
    a: Tensor
    b: Tensor
    tolerance: Tolerance
    key: Key | None = None
    head_size: int | None = None
    traits: Trait = Trait.NONE


@dataclass(frozen=True)
class Workers:
    threads: int
    progress: Progress | None = None


def tiles_of(*tensors: Tensor) -> Iterator[tuple[range, range]]:
    """Tiles for tensors of one shape. They are square if any of them is stored transposed."""
    rows, cols = tensors[0].rows, tensors[0].cols
    if not any(tensor.column_major for tensor in tensors):
        yield from tiles(rows, cols, _tile_size(tensors))
        return
    for top in range(0, rows, _SQUARE):
        for left in range(0, cols, _SQUARE):
            yield range(top, min(top + _SQUARE, rows)), range(left, min(left + _SQUARE, cols))


def _tile_size(tensors: tuple[Tensor, ...]) -> int:
    """Return how many values a tile has.

    A tile that is quantized, or compared as bytes, takes one pass, so a larger one is faster.
    """
    quantized = [tensor.codec.name for tensor in tensors if tensor.codec.quantized]
    if len(quantized) == 1 < len(tensors) and quantized[0] in NEVER_DECODED:
        return 4 * TILE
    one_type = len({tensor.codec for tensor in tensors}) < len(tensors)
    return 2 * TILE if quantized or one_type else TILE
