"""From a tensor that fails to the mistake that was made."""

import math
from collections import Counter
from collections.abc import Sequence

from refold.compare.finding import Finding
from refold.compare.orders import Reorderings
from refold.compare.pair import Pair, Workers
from refold.compare.sums import Measure
from refold.compare.swaps import find_swaps
from refold.compare.tolerance import UNRELATED

Failure = tuple[Pair, Measure]

# After this many tensors of one role in a row that no order explains, it is just another model.
_PATIENCE = 200


def diagnose(
    failures: Sequence[Failure], pairs: Sequence[Pair], workers: Workers
) -> dict[str, Finding]:
    """Return a finding for each name. `pairs` are all that a failing one may be confused with."""
    found = {pair.name: f for pair, measure in failures if (f := _from_sums(pair, measure))}
    unrelated = {p.name for p, measure in failures if p.a.rows > 1 and measure.rel_rms > UNRELATED}
    unexplained = [pair for pair, _ in failures if pair.name not in found]
    found |= find_swaps(unexplained, pairs, unrelated, workers)
    reorderings = Reorderings(pairs, workers)
    misses: Counter[object] = Counter()
    for pair, measure in failures:
        if pair.name not in found:
            sort = (pair.key and pair.key.role, pair.a.shape)
            # Moved rows are far off. A fine-tune moves many values, each by a little.
            tuned = measure.far > measure.count / 4 and measure.rel_rms < 0.1 and pair.a.rows > 1
            searched = misses[sort] < _PATIENCE and not tuned
            finding = reorderings.find(pair, measure) if searched else None
            misses[sort] = 0 if finding else misses[sort] + 1
            found[pair.name] = finding or _describe_values(pair, measure)
    return found


def _from_sums(pair: Pair, measure: Measure) -> Finding | None:
    if measure.non_finite_a or measure.non_finite_b:
        side = "B" if measure.non_finite_b else "A"
        count = measure.non_finite_b or measure.non_finite_a
        return Finding("non-finite", f"{count:,} NaN or infinite in {side}")
    if finding := _offset_or_scale(pair, measure):
        return finding
    if bool(measure.aa) != bool(measure.bb):
        return Finding("values", f"all zero in {'B' if measure.aa else 'A'}")
    return None


def _offset_or_scale(pair: Pair, measure: Measure) -> Finding | None:
    """Return whether one constant explains the difference, up to the noise of the types."""
    if measure.count < 2 or not 0 < measure.dd <= measure.aa + measure.bb + measure.dd < math.inf:
        return None
    size = measure.rms(measure.bb)
    if measure.offset_share >= measure.scale_share * (1 - 1e-6):
        finding = Finding("offset", f"B = A {_format_signed(measure.d / measure.count)}")
        left, size = measure.dd - measure.offset_share, max(size, measure.rms(measure.aa))
    else:
        factor = 1 + measure.ad / measure.aa
        finding = Finding("scaled", f"B = A * {factor:.{3 if abs(factor - 1) > 0.02 else 6}g}")
        # Two ways to the same number; the one from the smaller sum loses fewer digits.
        left = measure.dd - measure.scale_share
        if measure.bb < measure.dd:
            left = measure.bb - factor * factor * measure.aa
    error = measure.rms(measure.dd)
    # The sums are of float32 products, so what is left is known only to a thousandth or so.
    noise = max(pair.tolerance.rms(size, size), 0.003 * min(error, size))
    return finding if size and measure.rms(left) <= min(noise, 0.9 * error) else None


def _format_signed(amount: float) -> str:
    return f"{'-' if amount < 0 else '+'} {abs(amount):.3g}"


def _describe_values(pair: Pair, measure: Measure) -> Finding:
    if measure.first_far and measure.far < measure.count / 20:
        row, column = measure.first_far
        place = f"row {row}, column {column}" if pair.a.rows > 1 else f"element {column}"
        return Finding("values", f"{measure.far:,} of {measure.count:,} differ, first at {place}")
    types = " and ".join(dict.fromkeys((pair.a.codec.name, pair.b.codec.name)))
    return Finding("values", f"more than {types} can explain")
