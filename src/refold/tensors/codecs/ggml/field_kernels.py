"""The loops behind every block type. They take a type as data, so each is compiled only once."""

from refold.kernels.compiler import kernel
from refold.kernels.control import Run, loop, unrolled
from refold.kernels.memory import Buffer
from refold.kernels.trace import INDEX
from refold.kernels.values import LANES, floats, intrinsic, smaller, to_floats

_BATCH = 64  # blocks that stay in the first cache while every move passes over them


@kernel
def move_bits(source: Buffer, target: Buffer, moves: Buffer) -> None:
    """Run each (source byte, mask, rotation, target byte) on every row of two byte matrices."""
    rows = source.shape[0]
    for first in loop(0, rows, _BATCH):
        for move in loop(moves.shape[0]):
            read, mask, turn, write = (moves.row(move)[k] for k in range(4))
            for row in unrolled(first, smaller(first + _BATCH, rows), times=4):
                taken = (source.row(row).raw + read).of(INDEX)[0] & mask
                (target.row(row).raw + write).of(INDEX)[0] |= intrinsic("fshl", taken, taken, turn)


@kernel
def scale_levels(
    levels: Buffer, scales: Buffer, offsets: Buffer | None, out: Buffer, *, size: int
) -> None:
    """Fill `out` with the values. A scale and offset serve `size` levels, a multiple of `LANES`."""
    for group in loop(scales.size):
        scale, offset = floats(scales[group]), floats(offsets[group]) if offsets else None
        for start in range(0, size, LANES) if size <= 2 * LANES else loop(0, size, LANES):
            run = Run(group * size + start)
            scaled = to_floats(levels[run]) * scale
            out[run] = scaled if offset is None else scaled + offset


@kernel
def look_up_entries(entries: Buffer, codes: Buffer, out: Buffer) -> None:
    for i in unrolled(0, codes.size, times=4):
        out[i] = entries[codes[i]]
