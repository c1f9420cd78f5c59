"""Idefics 3 and SmolVLM: a SigLIP tower, whose patches are projected in squares."""

from dataclasses import replace

from refold.families.common import vision
from refold.families.common.multimodal import (
    INSIDE_AS_TEXT,
    PROCESSOR,
    WHOLE_PROCESSOR,
    WIDTH,
    InMmproj,
    InWrapper,
    Multimodal,
)
from refold.families.llama import LLAMA
from refold.model.family import Family
from refold.model.mapping.config_map import whole, written
from refold.model.mapping.table import under
from refold.model.part import Tower
from refold.model.parts.norms import FINAL_NORM, LAYER_NORMS
from refold.model.parts.vision import PATCHES, linear, merged, patch_count, patch_positions

_SCALE, _EDGE = "scale_factor", "longest_edge"  # an image is cut into tiles once it has this edge
_IN_WRAPPER = InWrapper(
    under("model.vision_model.", vision.CLIP_ROWS)
    | {"model.connector.modality_projection.proj": "project"},
    {
        **vision.PIXEL_KEYS,
        _SCALE: _SCALE,
        f"{PROCESSOR}.size.{_EDGE}": _EDGE,
        f"{PROCESSOR}.max_image_size": vision.square(_EDGE),
        f"{WHOLE_PROCESSOR}.image_seq_len": written(
            lambda f: patch_count(dict(f)) // f[_SCALE] ** 2
        ),
    },
)
_IN_MMPROJ = InMmproj(
    "idefics3",
    {**vision.MMPROJ_ROWS, "mm.model.fc": "project"},
    {**vision.MMPROJ_KEYS, "vision.projector.scale_factor": whole(_SCALE, required=True)}
    | {"vision.preproc_image_size": whole(_EDGE)},
    older=(vision.SWAPPED_MLP,),
    limits=(vision.OBLONG_MLP,),
)
TOWER = Family(
    "idefics3_vision",
    "Idefics3VisionTransformer",
    Tower(
        (PATCHES, patch_positions(), LAYER_NORMS),
        vision.PLAIN_LAYER,
        (FINAL_NORM, linear("project", merged(_SCALE), WIDTH)),
    ),
    vision.SIGLIP_DEFAULTS
    | {"hidden_size": 1152, "num_attention_heads": 16, "image_size": 224, "patch_size": 32}
    | {_SCALE: 2, _EDGE: 1456},
    (_IN_WRAPPER, _IN_MMPROJ),
    biases={f"patch {vision.LAYER_BIASES} final_norm": True},
)

WRAPPERS = [
    Multimodal(
        name,
        f"{kind}ForConditionalGeneration",
        LLAMA.name,
        INSIDE_AS_TEXT,
        (replace(TOWER, name=f"{name}_vision"),),
        {"image_token_id": "<image>"},
        any_text=True,
        constants={f"{PROCESSOR}.image_processor_type": f"{kind}ImageProcessor"},
    )
    for name, kind in (("idefics3", "Idefics3"), ("smolvlm", "SmolVLM"))
]
