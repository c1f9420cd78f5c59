"""The vision tower of Qwen3-VL, some of whose layers have a merger of their own, and Qwen3.5's."""

import math
from dataclasses import replace

from refold.containers.documents import Document
from refold.families.common import qwen_vision as qwen
from refold.families.common import vision
from refold.families.common.multimodal import INSIDE, WIDTH, InMmproj, InWrapper, Multimodal
from refold.families.qwen3_vl import TAPS
from refold.model.config import lookup
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, Facts, written
from refold.model.mapping.table import overlay, under
from refold.model.model import Prefixes
from refold.model.part import LAYER, Tower, When
from refold.model.parts.norms import FINAL_NORM
from refold.model.parts.vision import FRAME_PATCHES, norm_over, patch_positions, projector

_TAPPED, _POSITIONS = "deepstack_visual_indexes", "num_position_embeddings"
_MERGERS = "model.visual.deepstack_merger_list."
_ROWS = {
    **qwen.ROWS,
    "pos_embed": "positions",
    "blocks.{layer}.mlp.linear_fc1": "up",
    "blocks.{layer}.mlp.linear_fc2": "down",
    "deepstack_merger_list.{layer}.norm": "tap_norm",
    "deepstack_merger_list.{layer}.linear_fc1": "tap_up",
    "deepstack_merger_list.{layer}.linear_fc2": "tap",
    "merger.norm": "final_norm",
    "merger.linear_fc1": "project_up",
    "merger.linear_fc2": "project",
}
_MMPROJ_ROWS = {
    **qwen.FUSED_QKV,
    "v.deepstack.{layer}.norm": "tap_norm",
    "v.deepstack.{layer}.fc1": "tap_up",
    "v.deepstack.{layer}.fc2": "tap",
}
_KEYS = {
    **qwen.MMPROJ_KEYS,
    "vision.image_size": written(lambda f: math.isqrt(f[_POSITIONS]) * f["patch_size"]),
    "v.position_embd.weight": vision.dimensions(_POSITIONS),
    "vision.spatial_merge_size": written(2),
}
_FLAGS = ConfigKey(
    _TAPPED,
    list,
    [],
    encode=lambda facts: [layer in facts[_TAPPED] for layer in range(facts["num_hidden_layers"])],
    decode=lambda flags, _: {_TAPPED: [layer for layer, flag in enumerate(flags) if flag]},
)


def _numbered_in_turn(facts: Facts) -> Prefixes:
    taps = enumerate(facts[_TAPPED])
    return tuple((f"{_MERGERS}{layer}.", f"{_MERGERS}{number}.") for number, layer in taps)


def _tap_count(config: Document) -> int:
    tapped = lookup(config, f"vision_config.{_TAPPED}", TOWER.defaults[_TAPPED])
    return len(tapped) if isinstance(tapped, list) else 0


_IN_WRAPPER = InWrapper(under("model.visual.", _ROWS), qwen.KEYS | qwen.OUT_WIDTH, qwen.CONSTANTS)
_IN_MMPROJ = InMmproj("qwen3vl_merger", overlay(qwen.MMPROJ_ROWS, _MMPROJ_ROWS), _KEYS)
_TAP = (norm_over("tap_norm", qwen.MERGED), projector(qwen.MERGED, qwen.MERGED, WIDTH, "tap"))

TOWER_3_5 = Family(
    "qwen3_5_vision",
    "Qwen3_5VisionModel",
    Tower(
        (FRAME_PATCHES, patch_positions(_POSITIONS)), vision.PLAIN_LAYER, (FINAL_NORM, qwen.MERGER)
    ),
    {**qwen.DEFAULTS, **vision.HALF_PIXELS, "patch_size": 16, "hidden_act": vision.TANH_GELU}
    | {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, _POSITIONS: 2304},
    (_IN_WRAPPER, _IN_MMPROJ),
    biases={f"patch {vision.LAYER_BIASES} final_norm project_up project tap_norm tap_up tap": True},
    renamed=qwen.RENAMED,
)
TOWER = replace(
    TOWER_3_5,
    name="qwen3_vl_vision",
    architecture="Qwen3VLVisionModel",
    tower=replace(
        TOWER_3_5.tower, layer=(vision.PLAIN_LAYER, When(lambda f: f[LAYER] in f[_TAPPED], _TAP))
    ),
    defaults={**TOWER_3_5.defaults, _TAPPED: [8, 16, 24]},
    spellings=(
        replace(_IN_WRAPPER, moved=_numbered_in_turn),
        replace(_IN_MMPROJ, keys={**_KEYS, "vision.is_deepstack_layers": _FLAGS}),
    ),
)


def _wrapper(name: str, kind: str, tower: Family) -> Multimodal:
    return Multimodal(
        name,
        f"{kind}ForConditionalGeneration",
        f"{name}_text",
        INSIDE,
        (replace(tower, name=f"{name}_vision"),),
        qwen.TOKENS,
        text_facts={TAPS: _tap_count} if tower is TOWER else {},
    )


WRAPPERS = [
    _wrapper("qwen3_vl", "Qwen3VL", TOWER),
    _wrapper("qwen3_vl_moe", "Qwen3VLMoe", TOWER),
    _wrapper("qwen3_5", "Qwen3_5", TOWER_3_5),
    _wrapper("qwen3_5_moe", "Qwen3_5Moe", TOWER_3_5),
]
