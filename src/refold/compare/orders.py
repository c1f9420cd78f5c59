"""Finding that B has A's values in another order.

The first few columns of every row are enough to tell where each row went. Roles that layouts fuse
are searched together, since a wrong split moves rows from one of them to another.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from refold.compare.finding import Finding
from refold.compare.measure import measure_all
from refold.compare.pair import Pair, Workers
from refold.compare.samples import nearest, sample, spread
from refold.compare.sums import Measure
from refold.compare.swaps import swapped_with
from refold.compare.tolerance import DRIFT, UNRELATED
from refold.tensors import ops
from refold.tensors.index import Array
from refold.tensors.tensor import Tensor

_FUSED = (("q", "k", "v"), ("gate", "up"), ("expert_gate", "expert_up"))
_ROTARY_ROLES = ("q", "k", "q_norm", "k_norm")
_STRIP_VALUES = 2**22
_STRIP_WIDTHS = (16, 64)
_MOST_ROWS = 2**19
_TRACED_ROWS = 32
_RANKS, _LEAST_SHARE = (2, 3, 4, 6, 8, 16, 32, 64), 16  # values, so that no two are equal by chance
_HEAD_SIZES = range(8, 513, 2)


class _Strips(NamedTuple):
    """A few columns of tensors that may have been fused, one below the other."""

    pool: Sequence[Pair]
    a: Array
    b: Array
    starts: list[int]


class Reorderings:
    def __init__(self, pairs: Sequence[Pair], workers: Workers) -> None:
        self.by_key = {pair.key: pair for pair in pairs if pair.key}
        self.workers = Workers(workers.threads)

    def find(self, pair: Pair, measure: Measure) -> Finding | None:
        """Return how B has A's values, if it does. One far from A may have been trained too."""
        is_matrix = pair.a.rows > 1
        drift = DRIFT if is_matrix and measure.rel_rms > UNRELATED else 0.0
        if is_matrix and (finding := self._find_transpose(pair, drift)):
            return finding
        if finding := _find_moved_rows(pair, self._pool(pair), drift, "rows"):
            return finding
        if is_matrix and math.isclose(measure.aa, measure.bb, rel_tol=0.5):
            turned = replace(pair, a=ops.transpose(pair.a), b=ops.transpose(pair.b), key=None)
            finding = _find_moved_rows(turned, [turned], drift, "columns")
            if finding and finding.kind != "values":
                return Finding("row-order", "the columns are in another order")
            return finding
        return None

    def _find_transpose(self, pair: Pair, drift: float) -> Finding | None:
        """Return a finding if B is A transposed, and reshaped back where it is not square."""
        a, b = pair.a, pair.b
        if len(a.shape) != 2:
            return None
        trials = [replace(pair, b=ops.transpose(ops.reshape(b, a.shape[::-1])))]
        if a.rows != a.cols:
            trials.append(replace(pair, a=ops.transpose(ops.reshape(a, a.shape[::-1]))))
        finding = Finding("transposed", "" if a.rows == a.cols else "and then reshaped")
        for trial in trials:
            x, y = (sample(side, spread(a.rows, 64), 4) for side in (trial.a, trial.b))
            if np.linalg.norm(x - y) <= max(pair.tolerance.of_a_sample, drift) * np.linalg.norm(x):
                tolerance = replace(pair.tolerance, scales_span_rows=True)
                [measure] = measure_all([replace(trial, tolerance=tolerance)], self.workers)
                if measure.within(tolerance):
                    return finding
                if measure.rel_rms <= drift:
                    return finding.with_drift()
        return None

    def _pool(self, pair: Pair) -> list[Pair]:
        key = pair.key
        roles = next((roles for roles in _FUSED if key and key.role in roles), ())
        if key is None or not roles:
            return [pair]
        siblings = (self.by_key.get(key._replace(role=role)) for role in roles)
        width = _as_rows(pair.a).cols
        return [other for other in siblings if other and _as_rows(other.a).cols == width]


def _as_rows(tensor: Tensor) -> Tensor:
    """Return a tensor as a matrix. A vector follows the rows of its matrix."""
    return ops.transpose(tensor) if len(tensor.shape) == 1 else tensor


def _read_strips(pool: Sequence[Pair]) -> _Strips | None:
    starts = np.cumsum([0, *(_as_rows(pair.a).rows for pair in pool)]).tolist()
    if starts[-1] > _MOST_ROWS:
        return None
    width = int(np.clip(_STRIP_VALUES // starts[-1], *_STRIP_WIDTHS))
    a, b = (
        np.concatenate([sample(t, range(t.rows), width) for t in map(_as_rows, side)])
        for side in zip(*((pair.a, pair.b) for pair in pool), strict=True)
    )
    return _Strips(pool, a, b, starts)


def _find_moved_rows(pair: Pair, pool: Sequence[Pair], drift: float, lines: str) -> Finding | None:
    """Return where B's rows came from. `lines` is what they are in the tensor as it is stored."""
    strips = _read_strips(pool)
    if strips is None:
        return None
    place = [other.name for other in pool].index(pair.name)
    own = np.arange(strips.starts[place], strips.starts[place + 1])
    # Rows may have come from a sibling in a coarser type.
    limit = max(other.tolerance.of_a_sample for other in pool)
    if finding := _find_repeated_share(strips.a[own], strips.b[own], lines):
        return finding
    if strips.a.shape[1] > 1:
        finding = _trace_rows(pair, strips, own, limit, lines)
        if finding or drift <= limit or strips.a.shape[1] < _STRIP_WIDTHS[0]:
            return finding  # with few columns, some row is always that near
        finding = _trace_rows(pair, strips, own, drift, lines)
        return finding and finding.with_drift()
    a, b = strips.a[:, 0], strips.b[own, 0]
    size = np.linalg.norm(np.abs(b) + pair.tolerance.offset)
    limit = min(limit * size, np.linalg.norm(a[own] - b) / 4)
    for order, finding in _known_orders(pair, strips, own):
        if np.linalg.norm(a[order] - b) <= limit:
            return finding
    for ours, theirs in ((a[own], b), (a, strips.b[:, 0])):
        # Any two samples of one distribution are alike once sorted, so this must be much closer.
        if np.linalg.norm(np.sort(ours) - np.sort(theirs)) < limit * min(1, 4 / len(b) ** 0.5):
            return Finding("row-order", "the same values in another order")
    return None


def _find_repeated_share(a: Array, b: Array, lines: str) -> Finding | None:
    """Return a finding if one side has two equal shares of these rows, where the other has not."""
    for ranks in (n for n in _RANKS if len(a) % n == 0 and a.size >= n * _LEAST_SHARE):
        for side, ours, theirs in (("B", b, a), ("A", a, b)):
            own, other = ours.reshape(ranks, -1), theirs.reshape(ranks, -1)
            seen: dict[bytes, int] = {}
            for rank, share in enumerate(own):
                first = seen.setdefault(share.tobytes(), rank)
                gap = np.linalg.norm(other[rank] - other[first])
                if (
                    first != rank
                    and np.ptp(share)
                    and gap > DRIFT * np.linalg.norm(share - share.mean())
                ):
                    text = f"in {side}, the {lines} of rank {rank} of {ranks} repeat rank {first}'s"
                    return Finding("values", f"a share is stored twice: {text}")
    return None


def _trace_rows(
    pair: Pair, strips: _Strips, own: Array, limit: float, lines: str
) -> Finding | None:
    """Look in each side for rows of the other that are not where they should be."""
    a, b = strips.a, strips.b
    wrong = own[~_alike(a[own], b[own], limit)]
    if not wrong.size:
        return None
    rows = wrong[np.asarray(spread(len(wrong), _TRACED_ROWS))]
    sources = nearest(b[rows], a)
    if _alike(a[sources], b[rows], limit).mean() < 0.9:
        return None
    owners = set((np.searchsorted(strips.starts, sources, "right") - 1).tolist())
    if len(owners) == 1 and len(wrong) > 0.9 * len(own):
        source = strips.pool[owners.pop()]
        if source.name != pair.name and source.a.shape == pair.a.shape:
            return swapped_with(source.name)  # one of the two has had its rotary pairs reordered
    for order, finding in _known_orders(pair, strips, own):
        traced = _alike(a[order[rows - own[0]]], b[rows], limit).mean() >= 0.9
        if traced and _alike(a[order], b[own], limit).mean() >= 0.9:
            return finding
    if _alike(a[rows], b[nearest(a[rows], b)], limit).mean() < 0.9:
        return Finding("values", f"some {lines} repeat others, first at {wrong[0] - own[0]}")
    return Finding("row-order", "the same rows in another order")


def _alike(a: Array, b: Array, limit: float) -> Array:
    return np.asarray(np.vecdot(a - b, a - b) <= limit**2 * np.vecdot(a, a))


def _known_orders(pair: Pair, strips: _Strips, own: Array) -> Iterator[tuple[Array, Finding]]:
    """Yield, for each usual mistake, the row of A that B would have at each of `own`."""
    yield from ((own[order], finding) for order, finding in _rotary_orders(pair, len(own)))
    sizes = np.diff(strips.starts).tolist()
    if len(sizes) == 1:
        if pair.key or len(own) % 2:
            return
        sizes = [len(own) // 2] * 2  # it may be a gate and an up that an unknown model fuses
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    for steps in _divisors(math.gcd(*sizes))[1:]:
        woven = np.concatenate([part.reshape(steps, -1) for part in parts], axis=1).ravel()
        if len(sizes) == 3:
            how = f"q, k and v in {steps} groups against stacked"
        elif steps == sizes[0]:
            how = "gate and up interleaved against stacked"
        else:
            how = f"gate and up in halves for each of {steps} ranks against stacked"
        for order in (woven, np.argsort(woven)):
            yield order[own], Finding("row-order", how)


def _rotary_orders(pair: Pair, rows: int) -> Iterator[tuple[Array, Finding]]:
    head = pair.head_size
    sizes = [head] if head else [size for size in _HEAD_SIZES if size < rows]
    for size in (size for size in sizes if rows % size == 0):
        for how, order in zip(("more", "less"), _both_ways(rows, size), strict=True):
            yield order, Finding("rotary-order", f"B is interleaved once {how} than A")
    if head and pair.key and pair.key.role in _ROTARY_ROLES and rows % head == 0:
        # The keys of a grouped-query model, reordered as if there were one for each query head.
        for size in (size for size in _divisors(rows) if size % 2 == 0 and size != head):
            finding = Finding("rotary-order", f"pairs reordered for heads of {size}, not {head}")
            for ours, theirs in zip(
                _both_ways(rows, size), _both_ways(rows, head)[::-1], strict=True
            ):
                yield from ((order, finding) for order in (ours, ours[theirs], theirs[ours]))


def _both_ways(rows: int, head: int) -> tuple[Array, Array]:
    """Interleaving each head's halves, and undoing that."""
    order = np.arange(rows).reshape(-1, 2, head // 2).transpose(0, 2, 1).ravel()
    return order, np.argsort(order)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
