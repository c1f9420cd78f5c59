"""LFM2-VL: a SigLIP 2 tower, whose patches go through an MLP in squares."""

from refold.families.common import vision
from refold.families.common.multimodal import (
    INSIDE,
    PROCESSOR,
    WIDTH,
    InMmproj,
    InWrapper,
    Multimodal,
)
from refold.model.family import Family
from refold.model.mapping.config_map import whole, written
from refold.model.mapping.table import order, under
from refold.model.part import Tower, When
from refold.model.parts.norms import FINAL_NORM, LAYER_NORMS
from refold.model.parts.vision import PATCHES, merged, norm_over, patch_positions, projector

_SIDE, _INNER, _POSITIONS = "downsample_factor", "projector_hidden_size", "num_patches"
_BIAS, _NORM = "projector_bias", "projector_use_layernorm"
_OF_THE_PROJECTOR = {
    _SIDE: 2,
    _INNER: 2560,
    _BIAS: True,
    _NORM: True,
    "projector_hidden_act": "gelu",
}
_ROWS = {**vision.CLIP_ROWS, "embeddings.patch_embedding": order("patch", "row col color")}
_PROJECTOR = {"layer_norm": "project_norm", "linear_1": "project_up", "linear_2": "project"}
_IN_WRAPPER = InWrapper(
    under("model.vision_tower.vision_model.", _ROWS)
    | under("model.multi_modal_projector.", _PROJECTOR),
    {
        **vision.PIXEL_KEYS,
        **{key: key for key in _OF_THE_PROJECTOR},
        f"{PROCESSOR}.{_SIDE}": vision.repeated(_SIDE),
        f"{PROCESSOR}.encoder_patch_size": vision.repeated("patch_size"),
    },
    {f"{PROCESSOR}.image_processor_type": "Lfm2VlImageProcessor"},
    unused=("vision_tower.head.",),
    without_unused={"vision_config.vision_use_head": False},
)
_IN_MMPROJ = InMmproj(
    "lfm2",
    {
        **vision.MMPROJ_ROWS,
        "mm.input_norm": "project_norm",
        "mm.1": "project_up",
        "mm.2": "project",
    },
    {
        **vision.MMPROJ_KEYS,
        "vision.image_size": written(256),
        "vision.projector.scale_factor": whole(_SIDE, required=True),
        "v.position_embd.weight": vision.dimensions(_POSITIONS),
        "mm.1.weight": vision.dimensions(_INNER),
        "mm.input_norm.weight": vision.present(_NORM),
    },
)
_LAST = (
    When(_NORM, norm_over("project_norm", merged(_SIDE))),
    projector(merged(_SIDE), _INNER, WIDTH),
)
TOWER = Family(
    "siglip2_vision_model",
    "Siglip2VisionModel",
    Tower(
        (PATCHES, patch_positions(_POSITIONS), LAYER_NORMS), vision.PLAIN_LAYER, (FINAL_NORM, _LAST)
    ),
    {**vision.SIGLIP_DEFAULTS, **_OF_THE_PROJECTOR, _POSITIONS: 256},
    (_IN_WRAPPER, _IN_MMPROJ),
    biases={
        f"patch {vision.LAYER_BIASES} final_norm project_norm": True,
        "project_up project": _BIAS,
    },
)
_IDS = {"image_token_id": "<image>"}

WRAPPERS = [
    Multimodal("lfm2_vl", "Lfm2VlForConditionalGeneration", "lfm2", INSIDE, (TOWER,), _IDS, True)
]
