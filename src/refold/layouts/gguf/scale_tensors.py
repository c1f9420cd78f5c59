"""The `.scale` beside a matrix, by which llama.cpp multiplies it. An expert may have its own.

llama.cpp's converter writes these for NVFP4 and FP8 releases, and an `.input_scale` that serves
only activations.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.model.mapping.assembly import Entry
from refold.model.rows import Table
from refold.tensors import ops
from refold.tensors.codec import F32
from refold.tensors.scaled import scale_tensor
from refold.tensors.tensor import Tensor, Tensors

_SCALE, _INPUT_SCALE, _WEIGHT = ".scale", ".input_scale", ".weight"


def find_scales(stored: Tensors, table: Table) -> Tensors:
    """Return the tensors of either kind that lie beside a weight and are no role of their own."""
    own = {name.rpartition("}.")[2].removesuffix("{|}") for name in table if _SCALE in name}
    return {
        name: tensor
        for name, tensor in stored.items()
        if name.endswith((_SCALE, _INPUT_SCALE))
        and not name.endswith(tuple(own))
        and name.rpartition(".")[0] + _WEIGHT in stored
    }


def multiply_weights(weights: Tensors, scales: Tensors, reads_values: bool) -> Tensors:
    """Return the weights that llama.cpp computes with."""
    return {name: _apply(name, t, scales, 1, reads_values) for name, t in weights.items()}


def divide_entries(entries: Sequence[Entry], scales: Tensors, reads_values: bool) -> list[Entry]:
    """Return the entries as they are stored beside these scales."""
    return [replace(e, tensor=_apply(e.name, e.tensor, scales, -1, reads_values)) for e in entries]


def _apply(name: str, weight: Tensor, scales: Tensors, power: int, reads_values: bool) -> Tensor:
    scale = scales.get(name.removesuffix(_WEIGHT) + _SCALE) if name.endswith(_WEIGHT) else None
    if scale is None or not reads_values:
        return weight
    matrices = ops.unstack(weight) if len(weight.shape) == 3 and scale.size > 1 else [weight]
    if scale.size != len(matrices):
        raise RefoldError(
            f"The scale of {name} has {scale.size} values, and should have {len(matrices)}."
        )
    factors = scale.array(F32.dtype).ravel().tolist()
    if not all(0 < abs(factor) < math.inf for factor in factors):
        raise RefoldError(f"The scale of {name} is damaged: it is 0, infinite or not a number.")
    each = [scale_tensor(one, factor**power) for one, factor in zip(matrices, factors, strict=True)]
    return ops.stack(each) if each[1:] else each[0]
