"""Merging into tensors that have no role: finding them, and telling which way round they are."""

import re
from collections.abc import Mapping

from refold.errors import RefoldError
from refold.job import Job
from refold.lazy.codec import FLOATS
from refold.lazy.tensor import Tensor
from refold.lora.naming import are_transposed
from refold.model.adapter import FAN_IN_FAN_OUT, Adapter, Target, Update

_MOST_ROOTS = 64


def in_a_layer(target: Target) -> bool:
    return isinstance(target, str) and re.search(r"(^|\.)\d+\.", target) is not None


class StoredNames:
    """A checkpoint and the model that was trained on it may differ in the start of every name."""

    def __init__(self, tensors: Mapping[Target, Tensor]) -> None:
        roots = {name.partition(".")[0] for name in tensors if isinstance(name, str)}
        self.tensors, self.roots = tensors, roots if len(roots) <= _MOST_ROOTS else set()

    def find(self, target: Target) -> Target:
        """With a first part less or more, or the first two exchanged, if only one such exists."""
        if target in self.tensors or not isinstance(target, str):
            return target
        root, _, rest = target.partition(".")
        tower, _, inner = rest.partition(".")
        others = {rest, f"{tower}.{root}.{inner}", *(f"{own}.{target}" for own in self.roots)}
        found = [name for name in others if name in self.tensors and "." in name]
        return found[0] if len(found) == 1 else target


def oriented(
    updates: Mapping[Target, Update],
    tensors: Mapping[Target, Tensor],
    adapter: Adapter,
    where: str,
    job: Job,
) -> dict[Target, Update]:
    """Each update in the shape of its tensor, which may be stored [inputs, outputs].

    PEFT looks at the class of each layer and corrects `fan_in_fan_out`, so its config can be wrong.
    A square matrix therefore follows the oblong ones in the layers, if they agree.
    """
    shapes = {target: tensors[target].shape for target in updates}
    by_name = {t: u for t, u in updates.items() if isinstance(t, str) and not u.by_columns}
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
        if result[target].shape != shapes[target] or not (codec.quantized or codec in FLOATS):
            raise RefoldError(
                f"{where}: changes {target} as {list(update.shape)} floats, but it is "
                f"{codec.name} {list(shapes[target])}. It was trained on another model."
            )
    return result
