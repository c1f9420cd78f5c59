"""Which points of a grid may stand in for each pattern of levels.

A pattern is numbered by its levels, the first being the lowest digit. One that is a point of the
grid stands for itself. For the others, ggml weighs the points in the nearest few shells around
the pattern, nearest and then lowest first, and takes the first of least error.
"""

from typing import NamedTuple

import numpy as np

from refold.tensors.index import Array

COUNT_BITS = 8  # of a list's entry, which count its batches; the rest say where they start
_BAND = 9  # upper halves of patterns that are compared with the grid at once


class Candidates(NamedTuple):
    """Pairs of a pattern and a point, by pattern and then in ggml's order."""

    patterns: Array
    points: Array


def all_candidates(levels: Array, shells: int) -> Candidates:
    """Return ggml's lists, for a grid with these levels in each point."""
    low, high = map(_distances, np.split(levels, 2, axis=1), [int(levels.max()) + 1] * 2)
    patterns, points = [], []
    for first in range(0, len(high), _BAND):
        distances = (high[first : first + _BAND, None] + low).reshape(-1, len(levels))
        reach = distances.min(axis=1, keepdims=True)
        on_grid = reach == 0
        for _ in range(shells - 1):  # distances within reach wrap around, and so are not the least
            reach += (distances - (reach + 1)).min(axis=1, keepdims=True) + 1
        reach[on_grid] = 0
        rows, cols = np.divmod(np.flatnonzero(distances <= reach).astype(np.int32), len(levels))
        order = np.argsort(rows * 256 + distances[rows, cols], kind="stable")
        patterns.append(rows[order] + first * len(low))
        points.append(cols[order].astype(np.int16))
    return Candidates(np.concatenate(patterns), np.concatenate(points))


def _distances(levels: Array, count: int) -> Array:
    """Return the squared distance from each pattern of so many values to each point."""
    distances = np.zeros((1, len(levels)), np.uint8)
    for column in levels.T:
        steps = ((np.arange(count)[:, None] - column) ** 2).astype(np.uint8)
        distances = (steps[:, None] + distances).reshape(-1, len(levels))
    return distances


def drop_shadowed(candidates: Candidates, levels: Array) -> Candidates:
    """Return those with no other point in the box between them and their pattern.

    If each value is nearest to its level in the pattern, such another point misses no value by
    more, and comes first. So the rest, often four in five, cannot win whatever the weights.
    """
    count, size = int(levels.max()) + 1, levels.shape[1]
    lows, highs = np.triu_indices(count)
    span_between = np.zeros((count, count), np.int32)
    span_between[lows, highs] = span_between[highs, lows] = range(len(lows))
    inside = np.zeros((count,) * size, np.int16)  # points in each box, once every axis is spans
    inside[tuple(levels.T)] = 1
    for axis in reversed(range(size)):
        spans = zip(lows, highs + 1, strict=True)
        parts = (inside.take(range(*span), axis).sum(axis, np.int16) for span in spans)
        inside = np.stack(list(parts), axis)
    box = np.zeros(len(candidates.points), np.int32)
    for i in range(size):
        own = (np.arange(count**size) // count**i % count * count).astype(np.uint8)
        pairs = own[candidates.patterns] + levels[:, i].astype(np.uint8)[candidates.points]
        box *= len(lows)
        box += span_between.ravel()[pairs]
    alone = inside.ravel()[box] == 1
    return Candidates(candidates.patterns[alone], candidates.points[alone])


def in_batches(lists: list[Candidates], width: int) -> tuple[Array, Array]:
    """Return an entry for each pattern of these, and the batches of points that they refer to.

    A pattern's candidates run down its batches before they move to the next lane, so the first
    lane of least error holds the first such candidate. The last candidate fills what is left.
    """
    counts = np.concatenate([np.bincount(each.patterns) for each in lists])
    points = np.concatenate([each.points for each in lists])
    batches = -(-counts // width)
    assert batches.max() < 1 << COUNT_BITS
    first_batch, first_point = np.cumsum(batches) - batches, np.cumsum(counts) - counts
    owner = np.repeat(np.arange(len(counts)), batches)
    start, step = np.arange(len(owner)) - first_batch[owner], batches[owner]
    first, last = first_point[owner], counts[owner] - 1
    laid_out = np.stack(
        [points[first + np.minimum(start + k * step, last)] for k in range(width)], 1
    )
    return first_batch << COUNT_BITS | batches * (counts > 1), laid_out
