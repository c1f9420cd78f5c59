"""What kind of tensor a role is. Rules about types, ranks and comparisons go by these."""

import re
from enum import Flag, auto

from refold.tensors.tensor import Shape


class Trait(Flag):
    NONE = 0
    NORM = auto()
    UNSHIFTED = auto()  # a norm that does not share its family's offset
    ROUTER = auto()
    EXPERT = auto()  # each routed expert has its own
    NUMBERED = auto()  # it has copies that are numbered and stacked as experts are, and no router
    INDICES = auto()  # it holds whole numbers that pick among experts, and no weights
    LOOKUP = auto()  # a table whose rows are looked up, such as the embedding
    HEAD = auto()
    ROTARY = auto()  # its outputs are rotated by position
    BIAS = auto()
    FLOAT32 = auto()  # never quantized: every vector and bias, and a few small matrices
    OPTIONAL = auto()  # a checkpoint may lack it, whatever its config says
    AUXILIARY = auto()  # it changes no logit, so a layout with no place for it leaves it out
    MTP = auto()  # it lies in a multi-token prediction (MTP) layer
    SENSITIVE = auto()  # a projection that quantized releases in `hf` keep in floats
    ONLY_BLOCK_FP8 = auto()  # a projection that engines take in no other quantized type
    OTHER_TOWER = auto()  # it lies in a vision or audio tower, or in their projector


_LAYER = re.compile(r"(?:^|\.)(?:blk|blocks?|h|layers?)\.(\d{1,9})\.")
TOWER_WORDS = re.compile(r"vision|visual|audio|projector|connector")
_SIGNS = {
    Trait.EXPERT: re.compile(r"\.experts\.|_exps\."),
    Trait.NORM | Trait.FLOAT32: re.compile(r"norm"),
    Trait.ROUTER | Trait.FLOAT32: re.compile(r"router|ffn_gate_inp|\.gate\.weight$"),
    Trait.BIAS | Trait.FLOAT32: re.compile(r"bias$"),
    Trait.FLOAT32: re.compile(r"conv1d"),
    Trait.LOOKUP: re.compile(r"embed|embd|(^|\.)w[tp]e\."),
    Trait.HEAD: re.compile(r"head\b|^output\."),
    Trait.SENSITIVE: re.compile(r"\.(eh_proj|weights_proj|in_proj_(a|b|ba)|dt_proj|x_proj)\."),
    Trait.ONLY_BLOCK_FP8: re.compile(r"\.indexer\.wk\."),
    Trait.OTHER_TOWER: TOWER_WORDS,
}
_NUMBERED = re.compile(r"(^|\.)\d+\.")
_PROJECTION = re.compile(
    r"\w*proj\w*|w[123qkvo]\w*|W_pack|Wqkv|fc\w*|c_attn|c_fc|dense\w*|query_key_value"
)


def traits_by_name(name: str, shape: Shape) -> Trait:
    """Guess the traits of a tensor that has no role."""
    traits = Trait.FLOAT32 if len(shape) < 2 else Trait.NONE
    for trait, sign in _SIGNS.items():
        if sign.search(name):
            traits |= trait
    return traits


def layer_in_name(name: str) -> int | None:
    """Guess the layer of a tensor that has no role."""
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def is_numbered(name: str) -> bool:
    """Return whether a tensor lies in a list of modules, as those of layers do."""
    return _NUMBERED.search(name) is not None


def is_projection_name(name: str) -> bool:
    """Guess whether a tensor that has no role is the weight of a layer's linear module."""
    module = name.removesuffix(".weight").rpartition(".")[2]
    return is_numbered(name) and _PROJECTION.fullmatch(module) is not None
