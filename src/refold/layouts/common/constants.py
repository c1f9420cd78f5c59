"""Tensors that an engine demands and a model does not have, since its config determines them."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from refold.model.config import Config
from refold.model.model import Model
from refold.model.part import LAYER
from refold.model.spelling import Spelling
from refold.tensors.codec import F32
from refold.tensors.leaves import InMemory, Zeros
from refold.tensors.tensor import Shape, Tensor, Tensors, tiles

_TILE = 2**16


def missing_constants(spelling: Spelling, model: Model, tensors: Tensors) -> Tensors:
    """Return those for which the model has no tensor of its own."""
    return {
        name: InMemory(np.full(shape, value, np.float32)) if value else Zeros(shape, model.dtype)
        for name, shape, value in _list_constants(spelling, model)
        if name not in tensors
    }


def stored_constants(spelling: Spelling, model: Model, stored: Tensors, reads: bool) -> Tensors:
    """Return those that a file has. A tensor with other values is a weight, and not among them."""
    return {
        name: stored[name]
        for name, shape, value in _list_constants(spelling, model)
        if name in stored and stored[name].shape == shape
        if not reads or holds_only(stored[name], value)
    }


def facts_in_constants(spelling: Spelling, stored: Tensors) -> Config:
    """Return the facts that the first layer's constants state."""
    first = {name.format(layer=0): each.value for name, each in spelling.constants.items()}
    return {
        fact: float(str(stored[name].read(range(1), range(1), F32.dtype)[0, 0]))
        for name, fact in first.items()
        if isinstance(fact, str) and name in stored and stored[name].size
    }


def holds_only(tensor: Tensor, value: float) -> bool:
    pieces = (tensor.read(*tile, F32.dtype) for tile in tiles(tensor.rows, tensor.cols, _TILE))
    return all(np.all(piece == np.float32(value)) for piece in pieces)


def _list_constants(spelling: Spelling, model: Model) -> Iterator[tuple[str, Shape, float]]:
    for name, constant in spelling.constants.items():
        value = model.facts[constant.value] if isinstance(constant.value, str) else constant.value
        for layer in range(model.layers):
            if constant.shape and constant.where(facts := model.facts | {LAYER: layer}):
                yield name.format(layer=layer), constant.shape(facts), cast(float, value)
