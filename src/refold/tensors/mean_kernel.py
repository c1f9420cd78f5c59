"""The loop that adds up weighted terms, in their order."""

from collections.abc import Sequence

from refold.kernels.compiler import kernel
from refold.kernels.control import runs
from refold.kernels.memory import Buffer
from refold.kernels.values import Value
from refold.tensors.index import Array

AT_ONCE = 3


def add_up(terms: Sequence[tuple[Array, float]], divisor: float, out: Array) -> None:
    """Fill `out` with the sum of values times weights, over `divisor`. All are contiguous."""
    assert 0 < len(terms) <= AT_ONCE and all(values.size == out.size for values, _ in terms)
    filled = [*terms, *[(None, 0.0)] * (AT_ONCE - len(terms))]
    flat = (item for values, weight in filled for item in (values, float(weight)))
    _add_three(*flat, float(divisor), out)


@kernel
def _add_three(
    a: Buffer,
    of_a: Value,
    b: Buffer | None,
    of_b: Value,
    c: Buffer | None,
    of_c: Value,
    divisor: Value,
    out: Buffer,
) -> None:
    for run in runs(out.size):
        total = a[run] * of_a
        for values, weight in ((b, of_b), (c, of_c)):
            if values is not None:
                total = total + values[run] * weight
        out[run] = total / divisor
