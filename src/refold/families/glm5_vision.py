"""The vision tower of GLM-5-Next: GLM-OCR's, with clamps in its MLPs."""

from dataclasses import replace

from refold.families import glm4v_vision
from refold.spellings import (
    INSIDE,
    ConfigKey,
    Family,
    Multimodal,
    Spelling,
    float_key,
    vision,
    written,
)

_OCR = next(kind for kind in glm4v_vision.WRAPPERS if kind.name == "glm_ocr")
[_OCR_TOWER] = _OCR.towers
_HF, _GGUF = _OCR_TOWER.spelling("hf"), _OCR_TOWER.spelling("gguf")
_INNER = "projection_intermediate_size"


def _tokens(fact: str) -> ConfigKey:
    """Return the key for a bound on an image's tokens, which llama.cpp has as one on its area."""
    return ConfigKey(
        fact,
        int,
        required=True,
        encode=lambda facts: facts[fact] * (2 * facts["patch_size"]) ** 2,
        decode=lambda area, facts: {fact: area // (2 * facts["patch_size"]) ** 2},
    )


TOWER = Family(
    name="glm5_next_vision",
    architecture="Glm5NextVisionModel",
    tower=replace(_OCR_TOWER.tower, last=glm4v_vision.merger(_INNER)),
    defaults={
        **_OCR_TOWER.defaults,
        _INNER: 10240,
        "swiglu_limit": 10.0,
        "min_image_tokens": 16,
        "max_image_tokens": 8000,
    },
    biases=_OCR_TOWER.biases,
    renamed=_OCR_TOWER.renamed,
    section="vision_config",
    hf=Spelling(
        rows=_HF.rows,
        keys={
            **_HF.keys,
            "preprocessor.size": None,
            "preprocessor.min_image_tokens": "min_image_tokens",
            "preprocessor.max_image_tokens": "max_image_tokens",
            "preprocessor.image_processor_type": written("Glm5NextImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="glm5v",
        engine="tools/mtmd/models/glm4v.cpp",
        rows=_GGUF.rows,
        keys={
            **_GGUF.keys,
            "vision.spatial_merge_size": written(2),
            "vision.swiglu_clamp": float_key("swiglu_limit"),
            "vision.image_min_pixels": _tokens("min_image_tokens"),
            "vision.image_max_pixels": _tokens("max_image_tokens"),
            "mm.up.weight": vision.dimensions(_INNER),
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="glm5_next",
        architecture="Glm5NextForConditionalGeneration",
        releases=("GLM-5-Next",),
        text="glm5_next_text",
        prefixes=INSIDE,
        towers=(TOWER,),
        tokens=_OCR.tokens,
    ),
]
