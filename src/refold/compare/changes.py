"""What a fine-tune changed: its embeddings' new rows, and the roles and layers that moved most."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from refold.compare.finding import Finding
from refold.compare.measure import measure_all
from refold.compare.pair import Pair, Workers
from refold.compare.places import place_of
from refold.compare.sums import Measure
from refold.model.traits import Trait
from refold.tensors import ops

_SAME_TOKENS = 0.7  # a relative error; unrelated rows are 1.4 apart


def grown_embeddings(pairs: Sequence[Pair], workers: Workers) -> dict[str, Finding]:
    """Return a finding for each embedding or head that has more tokens on one side."""
    grown = [
        pair
        for pair in pairs
        if pair.traits & (Trait.LOOKUP | Trait.HEAD)
        and len(pair.a.shape) == len(pair.b.shape) <= 2
        and pair.a.shape[1:] == pair.b.shape[1:]
        and pair.a.shape != pair.b.shape
        and pair.a.size
        and pair.b.size
    ]
    shared = []
    for pair in grown:
        rows = range(min(pair.a.shape[0], pair.b.shape[0]))
        shared.append(replace(pair, a=ops.take(pair.a, 0, rows), b=ops.take(pair.b, 0, rows)))
    findings = {}
    for pair, measure in zip(grown, measure_all(shared, Workers(workers.threads)), strict=True):
        few, many = sorted((pair.a.shape[0], pair.b.shape[0]))
        side = "B" if pair.b.shape[0] == many else "A"
        if measure.within(pair.tolerance):
            old = "equal" if measure.equal else "close"
        else:
            old = f"changed by {measure.rel_rms:.2g}" if measure.rel_rms < _SAME_TOKENS else "other"
        text = f"grown in {side} from {few:,} to {many:,} rows; the shared ones are {old}"
        findings[pair.name] = Finding("shape", text)
    return findings


def rank_changes(measures: Mapping[str, Measure]) -> dict[str, list[dict[str, Any]]]:
    """Return the roles and the layers by their relative RMS change, the largest first."""
    pooled: dict[str, dict[object, Measure]] = {
        "role": defaultdict(Measure),
        "layer": defaultdict(Measure),
    }
    for name, measure in measures.items():
        place = place_of(name)
        # Norms are much larger than a matrix's values, so each tensor counts by its size.
        share = Measure(aa=measure.count, dd=measure.count * measure.rel_rms**2)
        pooled["role"][place.part].add(share)
        if place.layer is not None and ".*." not in place.part:
            pooled["layer"][place.layer].add(share)
    return {
        f"{by}s": [
            {by: which, "rel_rms": total.rel_rms}
            for which, total in sorted(totals.items(), key=lambda item: -item[1].rel_rms)
            if 0 < total.rel_rms < math.inf
        ]
        for by, totals in pooled.items()
    }
