"""Which tensors a quantized release quantizes: the projections in the language model's layers."""

from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.traits import Trait, is_projection_name
from refold.tensors.codec import FLOATS

_IN_FLOATS = Trait.FLOAT32 | Trait.LOOKUP | Trait.HEAD | Trait.SENSITIVE | Trait.OTHER_TOWER


def is_projection(entry: Entry, model: Model) -> bool:
    tensor, is_module = entry.tensor, entry.name.endswith(".weight")
    stacked = len(tensor.shape) == 3 and not is_module and Trait.EXPERT in entry.traits
    if not tensor.size or not (stacked or (len(tensor.shape) == 2 and is_module)):
        return False
    if not (tensor.codec.quantized or tensor.codec in FLOATS) or entry.traits & _IN_FLOATS:
        return False
    if entry.keys:
        return entry.keys[0].layer is not None
    return not model.wrapper and is_projection_name(entry.name)
