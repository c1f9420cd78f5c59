"""Functions that a layout applies to each value in storage."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from refold.tensors.codec import I32, I64, Scalar
from refold.tensors.computed import Computed, shift
from refold.tensors.mapped import Function, map_values
from refold.tensors.tensor import Tensor


@dataclass(frozen=True, eq=False)
class ValueMap:
    name: str
    to_stored: Callable[[Tensor], Tensor]
    from_stored: Callable[[Tensor], Tensor]


def value_map(name: str, function: Function, inverse: Function) -> ValueMap:
    forth = partial(map_values, function=function, inverse=inverse)
    return ValueMap(name, forth, partial(map_values, function=inverse, inverse=function))


@cache
def offset(amount: float) -> ValueMap:
    return ValueMap(f"{amount:+g}", partial(shift, amount=amount), partial(shift, amount=-amount))


def _whole(tensor: Tensor, codec: Scalar) -> Tensor:
    own = tensor.codec.value_type
    return Computed(tensor.shape, codec, lambda rows, cols, _: tensor.read(rows, cols, own))


INT32 = ValueMap("int32", partial(_whole, codec=I32), partial(_whole, codec=I64))
NEGATIVE_EXP = value_map("-exp", lambda x: -np.exp(x), lambda x: np.log(-x))
