"""Merging into tensors that have no role: telling which way round they are."""

import math
from collections.abc import Mapping

from refold.basics.errors import RefoldError
from refold.lora.naming import are_transposed
from refold.lora.stored_names import guessed_traits, in_a_layer
from refold.model.adapter import FAN_IN_FAN_OUT, Adapter, Target, Update, misfit
from refold.model.job import Job
from refold.model.traits import Trait
from refold.tensors.codec import FLOATS
from refold.tensors.tensor import Shape, Tensor


def _unroll_kernel(shape: Shape, kernel: Shape) -> Shape:
    """Return the shape of a convolution as a matrix, if it has this kernel."""
    return (shape[0], math.prod(shape[1:])) if shape[2:] == kernel else shape


def orient_updates(
    updates: Mapping[Target, Update],
    tensors: Mapping[Target, Tensor],
    adapter: Adapter,
    where: str,
    job: Job,
) -> dict[Target, Update]:
    """Return each update in the shape of its tensor, which may be stored [inputs, outputs].

    PEFT looks at the class of each layer and corrects `fan_in_fan_out`, so its config can be wrong.
    A square matrix therefore follows the oblong ones in the layers, if they agree.
    """
    shapes = {target: tensors[target].shape for target in updates}
    shapes |= {t: _unroll_kernel(shapes[t], u.kernel) for t, u in updates.items() if u.kernel}
    linear = {t: u for t, u in updates.items() if not (u.by_columns or u.kernel)}
    by_name = {t: u for t, u in linear.items() if isinstance(t, str)}
    stated = bool((adapter.origin.config or {}).get(FAN_IN_FAN_OUT))
    squares_turn = {}
    for axes, default in ((2, stated), (3, None)):
        alike = (t for t, u in by_name.items() if in_a_layer(t) and len(u.shape) == axes)
        seen = are_transposed({target: updates[target] for target in alike}, shapes)
        squares_turn[axes] = job.setting(FAN_IN_FAN_OUT, default if seen is None else seen)
    result = {}
    for target, update in updates.items():
        turn = update.shape != shapes[target]
        if target in by_name and update.shape[-1] == update.shape[-2]:
            turn = squares_turn[len(update.shape)]
            if turn is None:
                raise RefoldError(
                    f"{target}: is square, so its shape does not show which axis is the input. "
                    f"Give --set {FAN_IN_FAN_OUT}=true if it is [experts, inputs, outputs], "
                    "or else =false."
                )
            if not in_a_layer(target) and any(map(in_a_layer, updates)):
                turn = False  # a head is an ordinary linear layer, whatever the layers use
        result[target] = update.transposed() if target in by_name and turn else update
        codec = tensors[target].codec
        if not (codec.quantized or codec in FLOATS):
            raise RefoldError(f"{where}: changes {target}, which holds {codec.name}, not floats.")
        if result[target].shape != shapes[target]:
            is_an_end = update.by_columns or Trait.HEAD in guessed_traits(target)
            text = misfit(target, update.shape, shapes[target], is_an_end)
            raise RefoldError(f"{where}: {text}")
    return result
