"""Which tensors a quantized release quantizes: the projections in the language model's layers."""

import re

from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.traits import Trait, is_projection_name
from refold.tensors.codec import FLOATS

_IN_FLOATS = Trait.FLOAT32 | Trait.LOOKUP | Trait.HEAD | Trait.SENSITIVE | Trait.OTHER_TOWER
# transformers cuts this matrix of an encoder into three as it loads it, and loses its scales.
_CUT_ON_LOADING = re.compile(r"encoder\.layers\.\d+\.(attn|mixer)\.Wqkv\.")


def is_projection(entry: Entry, model: Model) -> bool:
    tensor, is_module = entry.tensor, entry.name.endswith(".weight")
    if not tensor.size or not (is_stacked(entry) or (len(tensor.shape) == 2 and is_module)):
        return False
    if not (tensor.codec.quantized or tensor.codec in FLOATS) or entry.traits & _IN_FLOATS:
        return False
    if entry.keys:
        return entry.keys[0].layer is not None and not _CUT_ON_LOADING.search(entry.name)
    return not model.wrapper and is_projection_name(entry.name)


def is_stacked(entry: Entry) -> bool:
    """Return whether a tensor holds a projection of every expert of a layer."""
    return len(entry.tensor.shape) == 3 and Trait.EXPERT in entry.traits
