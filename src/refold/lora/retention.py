"""How much of a merged adapter is left after rounding, measured on a sample of the values.

Weights that lie on a type's grid already are rounded back to where they were. So the share that is
left is the slope of the stored values along the update, not their distance from the exact sum.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from refold.model.model import Change
from refold.tensors.codec import F32
from refold.tensors.index import Array
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor

_LEAST_KEPT = 0.8
_DOUBT = 4  # standard errors by which a sample must miss that
_NEGLIGIBLE = 0.01  # of the whole update's square
_TENSORS, _VALUES, _WIDTH = 32, 2**14, 1024  # sampled of each pair of types, and of each tensor


class Stored(NamedTuple):
    """A tensor that adapters changed, as the output holds it."""

    name: str
    change: Change
    tensor: Tensor


class _Share(NamedTuple):
    kept: float
    variance: float  # of `kept`
    weight: float  # the update's sum of squares


def refuse_lost_update(stored: Iterable[Stored], notes: Notes) -> float | None:
    """Refuse each change of type that loses much of its update. Return the share kept in all."""
    groups: dict[tuple[str, str], list[Stored]] = defaultdict(list)
    for each in stored:
        groups[each.change.before.codec.name, each.tensor.codec.name].append(each)
    shares = {types: _measure_group(members) for types, members in groups.items()}
    whole = _pool(list(shares.values()))
    for types, share in shares.items():
        lost = share.kept + _DOUBT * math.sqrt(share.variance) < _LEAST_KEPT
        if lost and share.weight > _NEGLIGIBLE * whole.weight:
            text = f"Rounding to {types[1]} leaves {max(0, share.kept):.0%} of the adapter's update"
            for each in groups[types]:
                notes.refuse("update", f"{text}. {_remedy(each)}. This concerns", each.name)
    sure = whole.weight and math.sqrt(whole.variance) < 0.02
    return min(1.0, max(0.0, whole.kept)) if sure else None


def _remedy(stored: Stored) -> str:
    if not stored.tensor.codec.quantized:
        return "Give --dtype f32, or keep the adapter apart"
    return (
        "The weights lay on that type's grid, and went back to it. Merge into the float model "
        "and quantize that (for --quant base, give the release as --base), keep the changed "
        "tensors in floats, or keep the adapter apart"
    )


def _measure_group(members: Sequence[Stored]) -> _Share:
    """Pool some members, which are chosen by a hash so that no period of layers is favoured."""
    chosen = sorted(members, key=lambda each: zlib.crc32(each.name.encode(errors="replace")))
    share = _pool([_measure(each, number) for number, each in enumerate(chosen[:_TENSORS])])
    return share._replace(weight=share.weight * max(1, len(members) / _TENSORS))


def _measure(stored: Stored, seed: int) -> _Share:
    tensor, random = stored.tensor, np.random.default_rng(seed)
    width = min(tensor.cols, _WIDTH)
    height = min(tensor.rows, _VALUES // max(1, width))
    if not tensor.size:
        return _Share(1, 0, 0)
    top = int(random.integers(tensor.rows - height + 1))
    left = width * int(random.integers(tensor.cols // width))
    before, exact, held = (
        each.read(range(top, top + height), range(left, left + width), F32.dtype).astype(np.float64)
        for each in (*stored.change, tensor)
    )
    size = _dot(exact, exact)
    if not (size and np.isfinite([before, exact, held]).all()):
        return _Share(1, 0, 0)
    # A coarse type shrinks the weights and their update alike, which is no loss of the adapter.
    # So only the part of the update that does not lie along the weights counts.
    update = exact - before
    update -= exact * (_dot(update, exact) / size)
    weight, gain = _dot(update, update), _dot(held, exact) / size
    if not weight or gain <= 0:
        return _Share(0, 0, weight * tensor.size / exact.size)
    error = held / gain - exact
    slope = _dot(error, update) / weight
    noise = (error - slope * update) * update
    variance = _dot(noise, noise) / weight**2
    return _Share(1 + slope, variance, weight * tensor.size / exact.size)


def _dot(a: Array, b: Array) -> float:
    """Return the sum of the products, without BLAS, whose threads take longer to wake."""
    return float(np.einsum("ij,ij", a, b))


def _pool(shares: Sequence[_Share]) -> _Share:
    weight = sum(share.weight for share in shares)
    if not weight:
        return _Share(1, 0, 0)
    kept = sum(share.kept * share.weight for share in shares) / weight
    return _Share(kept, sum(s.variance * (s.weight / weight) ** 2 for s in shares), weight)
