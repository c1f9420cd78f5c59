"""Finding the tensor of A that B holds under another name."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from refold.basics.threads import ordered_map
from refold.compare.finding import Finding
from refold.compare.measure import measure_all
from refold.compare.pair import Pair, Workers
from refold.compare.samples import nearest, sample, spread
from refold.compare.tolerance import DRIFT, Tolerance
from refold.tensors.index import Array
from refold.tensors.tensor import Shape, Tensor

_MARKED_ROWS, _MARK_SIZE = 4, 128


def find_swaps(
    failing: Sequence[Pair], pairs: Sequence[Pair], unrelated: Collection[str], workers: Workers
) -> dict[str, Finding]:
    """Return the failing tensors that are others of A. The `unrelated` may also have been trained.

    A few values of each tensor point to a candidate, and reading all of it decides.
    """
    by_shape: dict[Shape, list[Pair]] = defaultdict(list)
    for pair in pairs:
        by_shape[pair.a.shape].append(pair)
    suspects: dict[Shape, list[Pair]] = defaultdict(list)
    for pair in failing:
        if len(by_shape[pair.a.shape]) > 1:
            suspects[pair.a.shape].append(pair)
    trials, sources = [], []
    for shape, group in suspects.items():
        candidates = by_shape[shape]
        known = _marks([pair.a for pair in candidates], workers)
        seen = _marks([pair.b for pair in group], workers)
        for pair, mark, number in zip(group, seen, nearest(seen, known), strict=True):
            source = candidates[number]
            tolerance = Tolerance.between(source.a, pair.b, pair.tolerance.offset)
            tolerance = tolerance.allowing_drift(pair.tolerance.drift, pair.tolerance.relative)
            distance, size = np.linalg.norm(mark - known[number]), np.linalg.norm(mark)
            limit = max(tolerance.of_a_sample, DRIFT * (pair.name in unrelated))
            if source is not pair and distance <= limit * (size + tolerance.offset):
                trials.append(replace(pair, a=source.a, tolerance=tolerance))
                sources.append(source.name)
    found = {}
    for trial, name, measure in zip(trials, sources, measure_all(trials, workers), strict=True):
        if measure.within(trial.tolerance):
            found[trial.name] = swapped_with(name)
        elif trial.name in unrelated and measure.rel_rms <= DRIFT:
            found[trial.name] = swapped_with(name).with_drift()
    return found


def swapped_with(source: str) -> Finding:
    return Finding("swapped", f"B holds A's {source}", source)


def _marks(tensors: Sequence[Tensor], workers: Workers) -> Array:
    rows = spread(tensors[0].rows, _MARKED_ROWS)
    width = _MARK_SIZE // len(rows)
    marks = ordered_map(
        lambda tensor: sample(tensor, rows, width).ravel(), tensors, workers.threads
    )
    return np.stack(list(marks))
