"""From a tensor that fails to the mistake that was made."""

from collections.abc import Sequence

from refold.comparison.finding import Finding
from refold.comparison.measure import Measure
from refold.comparison.orders import Reorderings
from refold.comparison.pair import Pair, Workers
from refold.comparison.swaps import find_swaps

Failure = tuple[Pair, Measure]


def diagnose(
    failures: Sequence[Failure], pairs: Sequence[Pair], workers: Workers
) -> dict[str, Finding]:
    """By name. `pairs` are all the tensors that a failing one may have been confused with."""
    found = {pair.name: f for pair, measure in failures if (f := _from_sums(pair, measure))}
    found |= find_swaps([pair for pair, _ in failures if pair.name not in found], pairs, workers)
    reorderings = Reorderings(pairs, workers)
    for pair, measure in failures:
        if pair.name not in found:
            found[pair.name] = reorderings.find(pair, measure) or _unexplained(pair, measure)
    return found


def _from_sums(pair: Pair, measure: Measure) -> Finding | None:
    if measure.non_finite_a or measure.non_finite_b:
        side = "B" if measure.non_finite_b else "A"
        count = measure.non_finite_b or measure.non_finite_a
        return Finding("non-finite", f"{count:,} NaN or infinite in {side}")
    left = measure.rms(measure.dd - max(measure.offset_share, measure.scale_share))
    error, size = measure.rms(measure.dd), measure.rms(measure.bb)
    shifted = measure.offset_share >= measure.scale_share * (1 - 1e-6)
    if shifted:
        size = max(size, measure.rms(measure.aa))
    # The sums are of float32 products, so what is left is known only to a thousandth or so.
    noise = max(pair.tolerance.rms(size, size), 0.003 * min(error, size))
    if measure.count > 1 and left <= min(noise, 0.85 * error):
        if shifted:
            return Finding("offset", f"B = A {_signed(measure.d / measure.count)}")
        if not _vanishes(measure.bb, measure.aa):
            return Finding("scaled", f"B = A * {1 + measure.ad / measure.aa:.3g}")
    for side, squares, others in (("A", measure.aa, measure.bb), ("B", measure.bb, measure.aa)):
        if others and (not squares or (side == "B" and _is_zero(measure))):
            return Finding("values", f"all zero in {side}")
    return None


def _vanishes(squares: float, others: float) -> bool:
    return squares <= 1e-12 * others


def _is_zero(measure: Measure) -> bool:
    return measure.dd == measure.aa == -measure.ad


def _signed(amount: float) -> str:
    return f"{'-' if amount < 0 else '+'} {abs(amount):.3g}"


def _unexplained(pair: Pair, measure: Measure) -> Finding:
    if measure.first_far and measure.far < measure.count / 20:
        row, column = measure.first_far
        place = f"row {row}, column {column}" if pair.a.rows > 1 else f"element {column}"
        return Finding("values", f"{measure.far:,} of {measure.count:,} differ, first at {place}")
    types = " and ".join(dict.fromkeys((pair.a.codec.name, pair.b.codec.name)))
    return Finding("values", f"more than {types} can explain")
