"""The loop that multiplies codes by scales."""

from refold.kernels.compiler import kernel
from refold.kernels.control import Run, loop, runs
from refold.kernels.memory import Buffer
from refold.kernels.values import Operand, Value, to_floats


@kernel
def scale_codes(
    codes: Buffer,
    levels: Buffer | None,
    scales: Buffer,
    zeros: Buffer | None,
    bands: Buffer,
    groups: Buffer,
    edges: Buffer | None,
    factor: Value,
    out: Buffer,
) -> None:
    """Fill `out` with `(levels[code] - zero) * scale * factor`.

    `bands` and `groups` give the row and column of each scale. `edges` bound the stretches of equal
    groups, if those are long. With no levels, a code is its own value.
    """

    def scale_run(row: Value, run: Run, zero: Operand, scale: Value) -> None:
        code = codes.row(row)[run]
        level = to_floats(code) if levels is None else levels.gather(code)
        out.row(row)[run] = (level - zero) * scale * factor

    rows, cols = codes.shape
    for row in loop(rows):
        own_scales, own_zeros = scales.row(bands[row]), zeros and zeros.row(bands[row])
        if edges is None:
            for run in runs(cols):
                group = groups[run]
                zero = own_zeros.gather(group) if own_zeros else 0
                scale_run(row, run, zero, own_scales.gather(group))
        else:
            for stretch in loop(edges.size - 1):
                group = groups[edges[stretch]]
                zero, scale = own_zeros[group] if own_zeros else 0, own_scales[group]
                for run in runs(edges[stretch], edges[stretch + 1]):
                    scale_run(row, run, zero, scale)
