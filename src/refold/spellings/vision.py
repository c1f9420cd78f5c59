"""The names and keys that vision towers share, in transformers and in an mmproj file."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from refold.model.assumptions import Assumptions, wrong_if
from refold.model.config import ABSENT, Config, Facts
from refold.model.keys import ConfigKey, Keys, computed, float_key, int_key, written
from refold.model.multimodal import PROCESSOR, WIDTH
from refold.model.parts.attention import attention
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.rows import shaped, shared

NAMES = "tensors"  # under this name, a key of an mmproj file is given the names of its tensors
TANH_GELU = "gelu_pytorch_tanh"
_GELUS = (TANH_GELU, "gelu", "gelu_new", "gelu_fast")  # llama.cpp has only the approximation
_ACTIVATION = "hidden_act"

_PIXELS = ("image_mean", "image_std")

CLIP_PIXELS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
SIGLIP_DEFAULTS = {
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_channels": 3,
    "patch_size": 16,
    "hidden_act": TANH_GELU,
    "layer_norm_eps": 1e-06,
    "image_size": 224,
}
SIGLIP_BIASES = "patch attn_norm q k v o mlp_norm up down final_norm"

PLAIN_LAYER = (ATTN_NORM, attention(positions=()), MLP_NORM, mlp(gated=False))
GATED_LAYER = (ATTN_NORM, attention(positions=()), MLP_NORM, mlp())

MMPROJ_ROWS = shared(
    {
        "v.class_embd{|}": "class_token",
        "v.patch_embd": shaped("patch", "hidden | color | row | col"),
        "v.position_embd": "positions",
        "v.pre_ln": "first_norm",
        "v.blk.{layer}.ln1": "attn_norm",
        "v.blk.{layer}.attn_q": "q",
        "v.blk.{layer}.attn_k": "k",
        "v.blk.{layer}.attn_v": "v",
        "v.blk.{layer}.attn_q_norm": "q_norm",
        "v.blk.{layer}.attn_k_norm": "k_norm",
        "v.blk.{layer}.attn_out": "o",
        "v.blk.{layer}.attn_post_norm": "attn_out_norm",
        "v.blk.{layer}.ln2": "mlp_norm",
        "v.blk.{layer}.ffn_gate": "gate",
        "v.blk.{layer}.ffn_up": "up",
        "v.blk.{layer}.ffn_down": "down",
        "v.blk.{layer}.ffn_post_norm": "mlp_out_norm",
        "v.post_ln": "final_norm",
    }
)
# The first converters exchanged these names. llama.cpp tells by the shapes.
SWAPPED_MLP = shared(
    {
        "v.blk.{layer}.ffn_down": "up",
        "v.blk.{layer}.ffn_up": "down",
    }
)
OBLONG_MLP: Assumptions = {
    "intermediate_size": wrong_if(
        lambda facts: facts["intermediate_size"] == facts["hidden_size"],
        "exchanges the two matrices of an MLP that is as wide as the tower, as this one is",
    )
}


def measured(fact: str, formula: Callable[[list[int], Facts], Any]) -> ConfigKey:
    """Return a fact that follows from the shape of the tensor that names this key."""
    return ConfigKey(fact, encode=lambda _: ABSENT, decode=lambda s, f: {fact: formula(s, f)})


def dimensions(*facts: str) -> ConfigKey:
    """Return facts that are the first dimensions of the tensor that names this key."""
    return ConfigKey(encode=lambda _: ABSENT, decode=lambda s, _: dict(zip(facts, s, strict=False)))


def present(fact: str) -> ConfigKey:
    """Return a fact that says whether the file has the tensor that names this key."""
    return replace(measured(fact, lambda shape, _: shape is not None), default=None)


def _by_channel(fact: str) -> ConfigKey:
    def decode(value: Any, _: Facts) -> Config:
        return {fact: list(map(float, value if isinstance(value, list) else [value] * 3))}

    return ConfigKey(fact, decode=decode)


def _gelu(used: bool, facts: Facts) -> Config:
    usual = facts[_ACTIVATION] if facts[_ACTIVATION] in _GELUS else TANH_GELU
    return {_ACTIVATION: usual if used else "quick_gelu"}


def _as_they_are(normalizes: bool, _: Facts) -> Config:
    return {} if normalizes else {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}


def repeated(fact: str) -> ConfigKey:
    """Return a setting of a processor that repeats a fact of its tower."""
    return written(lambda facts: facts[fact])


def square(*keys: str) -> ConfigKey:
    """Return a processor's setting that gives the side of an image under each of these keys."""
    return written(lambda facts: dict.fromkeys(keys, facts["image_size"]))


def pixel_limits(least: int, most: int) -> ConfigKey:
    """Return a processor's bounds on an image's area, from llama.cpp's on tokens of 4 patches."""
    bounds = {"shortest_edge": least, "longest_edge": most}
    return written(lambda f: {key: n * 4 * f["patch_size"] ** 2 for key, n in bounds.items()})


PIXEL_KEYS: Keys = {
    **{f"{PROCESSOR}.{fact}": _by_channel(fact) for fact in _PIXELS},
    f"{PROCESSOR}.do_normalize": ConfigKey(encode=lambda _: True, decode=_as_they_are),
}
MMPROJ_KEYS: Keys = {
    "has_vision_encoder": computed(True, bool),
    "vision.projection_dim": written(lambda facts: facts[WIDTH]),
    "vision.image_size": int_key("image_size"),
    "vision.patch_size": int_key("patch_size", required=True),
    "vision.embedding_length": int_key("hidden_size", required=True),
    # Converters state other widths here, which llama.cpp never reads.
    "vision.feed_forward_length": written(lambda facts: facts["intermediate_size"]),
    "v.blk.0.ffn_up.weight": measured(
        "intermediate_size", lambda shape, facts: shape[0] * shape[1] // facts["hidden_size"]
    ),
    "vision.block_count": int_key("num_hidden_layers", required=True),
    "vision.attention.head_count": int_key("num_attention_heads", required=True),
    "vision.attention.layer_norm_epsilon": float_key("layer_norm_eps"),
    **{f"vision.{fact}": _by_channel(fact) for fact in _PIXELS},
    "use_gelu": ConfigKey(
        _ACTIVATION, bool, False, encode=lambda f: f[_ACTIVATION] in _GELUS or ABSENT, decode=_gelu
    ),
    "use_silu": ConfigKey(
        _ACTIVATION,
        bool,
        encode=lambda facts: facts[_ACTIVATION] == "silu" or ABSENT,
        decode=lambda used, _: {_ACTIVATION: "silu"} if used else {},
    ),
}

# Bounds on an image's area, under the names that either version of transformers gives them.
AREA_KEYS: Keys = {
    f"{PROCESSOR}.size.shortest_edge": "min_pixels",
    f"{PROCESSOR}.size.longest_edge": "max_pixels",
    f"{PROCESSOR}.min_pixels": "min_pixels",
    f"{PROCESSOR}.max_pixels": "max_pixels",
}
MMPROJ_AREA_KEYS: Keys = {
    "vision.image_min_pixels": int_key("min_pixels"),
    "vision.image_max_pixels": int_key("max_pixels"),
}

# MiniCPM-V's. Here an image's size is that of a slice, and not that of the table of positions.
MMPROJ_SLICE_KEYS: Keys = {
    "vision.image_size": int_key("scale_resolution", required=True),
    "vision.max_slice_nums": int_key("max_slice_nums", 9),
    "v.position_embd.weight": measured(
        "image_size", lambda shape, facts: math.isqrt(shape[0]) * facts["patch_size"]
    ),
}
SEVENTY_POSITIONS: Assumptions = {
    "image_size": wrong_if(
        lambda facts: facts["image_size"] // facts["patch_size"] != 70,
        "needs a table of 70 by 70 positions",
    )
}
