"""One checkpoint, read as far as it can be."""

from dataclasses import dataclass, field, replace

from refold.model.adapter import Adapter
from refold.model.mapping.assembly import MisfitError
from refold.model.mapping.slots import Slot
from refold.model.model import Model
from refold.model.roles import Key
from refold.pipeline.reading import Opened, read_content
from refold.tensors import ops
from refold.tensors.tensor import Tensor


@dataclass(frozen=True)
class Side:
    content: Model | Adapter
    layout: str
    problem: str | None = None  # why the tensors are not those that the config implies
    # Roles in a stored tensor of the wrong shape. The model has those that fit once transposed.
    misshapen: dict[Key, Tensor] = field(default_factory=dict)


def read_side(opened: Opened) -> Side:
    """Read a checkpoint for a comparison, which no missing, extra or misshapen tensor stops."""
    try:
        return Side(read_content(opened), opened.layout.name)
    except MisfitError as misfit:
        return _salvage(misfit, opened.layout.name)


def _salvage(misfit: MisfitError, layout: str) -> Side:
    shares: list[dict[Key, Tensor]] = [{} for _ in misfit.ranks]
    misshapen: dict[Key, Tensor] = {}
    for slot in misfit.found:
        stored = [rank[slot.name] for rank in misfit.ranks if slot.name in rank]
        if len(stored) < len(shares):
            continue
        if wrong := [tensor for tensor in stored if tensor.shape != slot.shape]:
            misshapen |= dict.fromkeys(slot.keys, wrong[0])
            stored = [_turn_to_fit(tensor, slot) for tensor in stored]
        if all(tensor.shape == slot.shape for tensor in stored):
            for share, tensor in zip(shares, stored, strict=True):
                share |= slot.read(tensor)
    expected = {slot.name for slot in misfit.found}
    unknown = {name: tensor for name, tensor in misfit.ranks[0].items() if name not in expected}
    model = replace(
        misfit.model, tensors=misfit.sharding.join(shares), extras=misfit.model.extras | unknown
    )
    return Side(model, layout, str(misfit).rpartition("\n")[0] or str(misfit), misshapen)


def _turn_to_fit(tensor: Tensor, slot: Slot) -> Tensor:
    """Return the tensor with its last two axes exchanged, if that gives it the slot's shape."""
    if tensor.shape != (*slot.shape[:-2], *slot.shape[:-3:-1]) or len(slot.shape) < 2:
        return tensor
    if len(tensor.shape) == 2:
        return ops.transpose(tensor)
    return ops.stack([ops.transpose(matrix) for matrix in ops.unstack(tensor)])
