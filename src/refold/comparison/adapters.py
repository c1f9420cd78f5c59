"""An adapter as the change that it makes, so that fused and unfused forms are the same."""

from dataclasses import replace
from functools import partial

import numpy as np

from refold.comparison.naming import name_of
from refold.comparison.pair import tiles_of
from refold.lazy import ops
from refold.lazy.codec import F32, F64, Codec, DType
from refold.lazy.computed import Computed, same_values
from refold.lazy.index import Array, Index
from refold.lazy.tensor import Tensor
from refold.model.adapter import Adapter, Update
from refold.model.roles import Key

Named = dict[str, tuple[Tensor, Key | None]]


def effects(a: Adapter, b: Adapter) -> tuple[Named, Named]:
    """Each side's tensors by name. Equal factors give one tensor, which then needs no reading."""
    ours, theirs = (
        {name_of(t, adapter.base): (_trimmed(update), t) for t, update in adapter.updates.items()}
        for adapter in (a, b)
    )
    results: tuple[Named, Named] = ({}, {})
    for adapter, updates, others, result in zip(
        (a, b), (ours, theirs), (theirs, ours), results, strict=True
    ):
        for name, (update, target) in updates.items():
            if name in others or _does_something(update):  # fusing pads with updates of zero
                result[name] = (_product(update), target if isinstance(target, Key) else None)
                if update.magnitude is not None:
                    result[f"{name} (magnitude)"] = (update.magnitude, None)
                if update.bias is not None and _live(update.bias, 1).any():
                    result[f"{name} (bias)"] = (_scaled(update.bias, update.scale), None)
        for target, tensor in adapter.saved.items():
            result[f"{name_of(target, adapter.base)} (saved)"] = (tensor, None)
    for name in ours.keys() & theirs.keys():
        if _same_factors(ours[name][0], theirs[name][0]):
            results[1][name] = results[0][name]
    return results


def _live(tensor: Tensor, axis: int) -> Array:
    """Which rows (axis 0) or columns hold anything but zeros."""
    live = np.zeros(tensor.cols if axis else tensor.rows, bool)
    for tile in tiles_of(tensor):
        live[tile[axis].start : tile[axis].stop] |= tensor.read(*tile, F32.dtype).any(1 - axis)
    return live


def _trimmed(update: Update) -> Update:
    """Without the zeros that fusing and padding add to the rank. One component always stays."""
    kept = np.flatnonzero(_live(update.a, 0) & _live(update.b, 1))
    kept = kept if kept.size else np.arange(1)
    a, b = ops.take(update.a, 0, kept), ops.take(update.b, 1, kept)
    return replace(update, a=a, b=b, alpha=update.scale * len(kept), rslora=False)


def _does_something(update: Update) -> bool:
    if update.magnitude is not None or (update.bias is not None and _live(update.bias, 1).any()):
        return True
    return bool(update.scale and _live(update.a, 0).any() and _live(update.b, 1).any())


def _same_factors(x: Update, y: Update) -> bool:
    return _f32(x.scale) == _f32(y.scale) and same_values(x.a, y.a) and same_values(x.b, y.b)


def _f32(scale: float) -> float:
    """Some layouts state alpha only as a float32."""
    return float(np.float32(scale))


def _noise(*factors: Tensor) -> Codec:
    """Rounded factors give an error that follows the size of a whole row, as a quantizer's does."""
    error = sum(factor.codec.error for factor in factors) + F32.error
    return Codec(" x ".join(factor.codec.name for factor in factors), 2 * error)


def _product(update: Update) -> Tensor:
    shape = (update.b.rows, update.a.cols)
    return Computed(shape, _noise(update.b, update.a), partial(_product_tile, update), cost=2)


def _product_tile(update: Update, rows: Index, cols: Index, dtype: DType) -> Array:
    """In float64, so that the order of the components changes nothing that float32 shows."""
    rank = range(update.rank)
    b = update.b.read(rows, rank, F64.dtype) * _f32(update.scale)
    return b @ update.a.read(rank, cols, F64.dtype)


def _scaled(bias: Tensor, scale: float) -> Tensor:
    return Computed(
        bias.shape, _noise(bias), lambda rows, cols, _: bias.read(rows, cols, F64.dtype) * scale
    )
