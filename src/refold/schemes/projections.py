"""Which tensors a quantized release quantizes: the projections in the language model's layers."""

import re

from refold.lazy.codec import FLOATS
from refold.mapping.assembly import Entry
from refold.model.model import Model

# The last part of a module's name. These lists serve unknown architectures too, so they go by name.
_PROJECTIONS = re.compile(
    r"\w*proj\w*|w[123qkvo]\w*|W_pack|Wqkv|fc\w*|c_attn|c_fc|dense\w*|query_key_value"
)
_SENSITIVE = re.compile(r"eh_proj|weights_proj|in_proj_(a|b|ba)|dt_proj|x_proj")
_IN_A_LAYER = re.compile(r"\.\d+\.")
_OTHER_PARTS = re.compile(r"vision|visual|audio|projector|embed|router|head\b")


def is_projection(entry: Entry, model: Model) -> bool:
    name, tensor = entry.name.removesuffix(".weight"), entry.tensor
    stacked = len(tensor.shape) == 3 and name == entry.name and ".experts." in name
    if not tensor.size or not (stacked or (len(tensor.shape) == 2 and name != entry.name)):
        return False
    if not (tensor.codec.quantized or tensor.codec in FLOATS) or (model.wrapper and not entry.keys):
        return False
    last = name.rpartition(".")[2]
    return bool(
        _PROJECTIONS.fullmatch(last)
        and _IN_A_LAYER.search(name)
        and not (_SENSITIVE.fullmatch(last) or _OTHER_PARTS.search(name))
    )
