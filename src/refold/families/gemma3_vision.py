"""Gemma 3's SigLIP tower, and the projector that pools its patches."""

import math

from refold.families.common import vision
from refold.families.common.multimodal import (
    OUTSIDE,
    PROCESSOR,
    WIDTH,
    InMmproj,
    InWrapper,
    Multimodal,
)
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey
from refold.model.mapping.table import plus, transposed, under
from refold.model.part import Tower
from refold.model.parts.norms import FINAL_NORM, LAYER_NORMS, norm
from refold.model.parts.vision import PATCHES, linear, patch_count, patch_positions
from refold.model.traits import Trait

_TOKENS = "mm_tokens_per_image"
_POOLING = ConfigKey(
    _TOKENS,
    int,
    4,
    encode=lambda facts: math.isqrt(patch_count(dict(facts)) // facts[_TOKENS]),
    decode=lambda side, facts: {_TOKENS: patch_count(dict(facts)) // side**2},
)
_IN_WRAPPER = InWrapper(
    under("vision_tower.vision_model.", vision.CLIP_ROWS)
    | {"multi_modal_projector.mm_soft_emb_norm": "project_norm"}
    | {"multi_modal_projector.mm_input_projection_weight{|}": transposed("project")},
    {
        **vision.PIXEL_KEYS,
        _TOKENS: _TOKENS,
        f"{PROCESSOR}.size": vision.square("height", "width"),
        f"{PROCESSOR}.image_seq_length": vision.repeated(_TOKENS),
    },
    {f"{PROCESSOR}.image_processor_type": "Gemma3ImageProcessor"},
    unused=("vision_tower.head.",),
    without_unused={"vision_config.vision_use_head": False},
)
_IN_MMPROJ = InMmproj(
    "gemma3",
    {**vision.MMPROJ_ROWS, "mm.soft_emb_norm": plus("project_norm", 1.0)}
    | {"mm.input_projection": transposed("project")},
    {**vision.MMPROJ_KEYS, "vision.projector.scale_factor": _POOLING},
    older=(vision.SWAPPED_MLP,),
    limits=(vision.OBLONG_MLP,),
)
TOWER = Family(
    "siglip_vision_model",
    "SiglipVisionModel",
    Tower(
        (PATCHES, patch_positions(), LAYER_NORMS),
        vision.PLAIN_LAYER,
        (FINAL_NORM, norm("project_norm"), linear("project", "hidden_size", WIDTH, Trait.FLOAT32)),
    ),
    vision.SIGLIP_DEFAULTS | {"image_size": 224, _TOKENS: 256},
    (_IN_WRAPPER, _IN_MMPROJ),
    biases={f"patch {vision.LAYER_BIASES} final_norm": True},
)
_IDS = {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"}
_IDS |= {"image_token_index": "<image_soft_token>"}

WRAPPERS = [
    Multimodal("gemma3", "Gemma3ForConditionalGeneration", "gemma3_text", OUTSIDE, (TOWER,), _IDS)
]
