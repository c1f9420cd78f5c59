"""Pure steps that fit a model to what its target can hold."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache

import numpy as np

from refold.model.config import TIED
from refold.model.model import Model
from refold.model.parts.decoder import NORMALIZED_COLUMNS, NORMALIZED_HEAD
from refold.model.roles import HEAD
from refold.model.traits import Trait
from refold.tensors.codec import F32, DType
from refold.tensors.computed import Computed
from refold.tensors.index import Array, Index, pick
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor

_BAND = 256  # rows of a head that are read at once


def without_auxiliary(model: Model, held: Collection[str], layout: str, notes: Notes) -> Model:
    """Leave out the roles that change no logit, unless they are `held`."""
    lost = model.known_family.roles_with(Trait.AUXILIARY) - set(held)
    if not lost:
        return model
    kept = {}
    for key, tensor in model.tensors.items():
        if key.role in lost:
            notes.add("lossy", f"Left out, since the {layout} layout does not hold them", str(key))
        else:
            kept[key] = tensor
    return replace(model, tensors=kept, widened=model.widened.intersection(kept))


def bake_head(model: Model, notes: Notes) -> Model:
    """Normalise the rows of a head that asks for it, for a layout that cannot state that."""
    if not model.family or not model.config.get(NORMALIZED_HEAD):
        return model
    notes.add("lossy", "Normalised the rows of the head, which rounds and cannot be undone.")
    config = {key: value for key, value in model.config.items() if key != NORMALIZED_HEAD}
    head = _unit_rows(model.with_head().tensors[HEAD])
    return replace(model, config=config | {TIED: False}, tensors=model.tensors | {HEAD: head})


def bake_head_columns(model: Model, notes: Notes) -> Model:
    """Normalise the columns of a head that asks for it, which only the model's own code does."""
    if NORMALIZED_COLUMNS not in model.maths:
        return model
    text = "Normalised the columns of the head, as the model's own code does. That rounds them."
    notes.mended(NORMALIZED_COLUMNS, text)
    head = _unit_columns(model.with_head().tensors[HEAD])
    model = model.with_facts(**{NORMALIZED_COLUMNS: False, TIED: False})
    return replace(model, tensors=model.tensors | {HEAD: head})


def _unit_columns(head: Tensor) -> Tensor:
    @cache
    def measure() -> Array:
        bands = (range(at, min(at + _BAND, head.rows)) for at in range(0, head.rows, _BAND))
        values = (head.read(band, range(head.cols), F32.dtype) for band in bands)
        squares = sum(np.square(each, dtype=np.float64).sum(axis=0) for each in values)
        return np.asarray(np.sqrt(squares) + 1e-7, np.float32)[None]

    def compute(rows: Index, cols: Index, dtype: DType) -> Array:
        return pick(head.read(rows, range(head.cols), F32.dtype) / measure(), 1, cols, 0)

    return Computed(head.shape, head.codec, compute)


def _unit_rows(head: Tensor) -> Tensor:
    def compute(rows: Index, cols: Index, dtype: DType) -> Array:
        values = head.read(rows, range(head.cols), F32.dtype)
        lengths = np.sqrt(np.square(values, dtype=np.float64).sum(axis=1, keepdims=True))
        values /= np.maximum(lengths, 1e-12).astype(np.float32)
        return pick(values, 1, cols, 0)

    return Computed(head.shape, head.codec, compute)
