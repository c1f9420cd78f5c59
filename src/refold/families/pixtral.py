"""Pixtral's vision tower, alone in LLaVA's wrapper or with a merger in Mistral 3 and LightOnOCR."""

from dataclasses import replace

from refold.families.common import vision
from refold.families.common.defaults import defaults
from refold.families.common.multimodal import (
    INSIDE,
    OUTSIDE,
    PROCESSOR,
    WHOLE_PROCESSOR,
    WIDTH,
    InMmproj,
    InWrapper,
    Multimodal,
)
from refold.families.llama import LLAMA
from refold.families.mistral import MISTRAL
from refold.families.qwen3 import QWEN3
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, whole, written
from refold.model.mapping.table import Table, interleaved, overlay, under
from refold.model.part import Parts, Tower
from refold.model.parts.norms import norm
from refold.model.parts.vision import PATCHES, linear, merged, projector

_MERGE, _BIAS, _LAYER = "spatial_merge_size", "multimodal_projector_bias", "vision_feature_layer"
_ROWS: Table = {
    "patch_conv": vision.PATCH,
    "ln_pre": "first_norm",
    "transformer.layers.{layer}.attention_norm": "attn_norm",
    **{f"transformer.layers.{{layer}}.attention.{role}_proj": role for role in "qkvo"},
    "transformer.layers.{layer}.ffn_norm": "mlp_norm",
    **{f"transformer.layers.{{layer}}.feed_forward.{r}_proj": r for r in ("gate", "up", "down")},
}
_PROJECTOR: Table = {"linear_1": "project_up", "linear_2": "project"}
_PROJECTOR = {**_PROJECTOR, "norm": "merge_norm", "patch_merger.merging_layer": "merge"}
_MMPROJ_ROWS: Table = {
    "v.blk.{layer}.attn_q": interleaved("q"),
    "v.blk.{layer}.attn_k": interleaved("k"),
    "mm.input_norm": "merge_norm",
    "mm.patch_merger": "merge",
    "mm.1": "project_up",
    "mm.2": "project",
}
_KEYS: dict[str, ConfigKey | str] = {**vision.PIXEL_KEYS, _BIAS: _BIAS, _LAYER: _LAYER}
_KEYS |= {"projector_hidden_act": "projector_hidden_act"}
_KEYS |= {f"{PROCESSOR}.size": vision.square("longest_edge")}
_KEYS |= {
    f"{where}.patch_size": vision.repeated("patch_size") for where in (PROCESSOR, WHOLE_PROCESSOR)
}
_IN_WRAPPER = InWrapper(
    under("vision_tower.", _ROWS) | under("multi_modal_projector.", _PROJECTOR),
    _KEYS,
    {f"{PROCESSOR}.image_processor_type": "PixtralImageProcessor"},
)
_IN_MMPROJ = InMmproj(
    "pixtral",
    overlay(vision.MMPROJ_ROWS, _MMPROJ_ROWS),
    {**vision.MMPROJ_KEYS, "vision.attention.layer_norm_epsilon": written(1e-5)}
    | {"mm.1.bias": vision.present(_BIAS)},
    token_rows={"v.token_embd.img_break": "[IMG_BREAK]"},
)
_DEFAULTS = defaults(vision.CLIP_PIXELS, hidden=1024, ff=4096, layers=24, heads=16, num_channels=3)
_DEFAULTS |= {"image_size": 1024, "patch_size": 16, "hidden_act": "gelu", "rope_theta": 1e4}
_DEFAULTS |= {"projector_hidden_act": "gelu", _LAYER: -1}


def _tower(*last: Parts) -> Tower:
    return Tower((PATCHES, norm("first_norm")), vision.GATED_LAYER, last)


_MERGER = (norm("merge_norm"), linear("merge", merged(_MERGE), "hidden_size"))
_MERGING = replace(
    _IN_WRAPPER,
    keys=_KEYS | {_MERGE: _MERGE, f"{WHOLE_PROCESSOR}.{_MERGE}": vision.repeated(_MERGE)},
)
_MERGING_KEYS = {**_IN_MMPROJ.keys, f"vision.{_MERGE}": whole(_MERGE, required=True)}

MERGING_TOWER = Family(
    "pixtral",
    "PixtralVisionModel",
    _tower(_MERGER, projector("hidden_size", WIDTH, WIDTH)),
    _DEFAULTS | {_MERGE: 2, _BIAS: False},
    (_MERGING, replace(_IN_MMPROJ, keys=_MERGING_KEYS)),
    biases={"project_up project": _BIAS},
)
_PLAIN_TOWER = replace(
    MERGING_TOWER,
    tower=_tower(projector("hidden_size", WIDTH, WIDTH)),
    defaults=_DEFAULTS | {_BIAS: True},
    spellings=(
        replace(
            _IN_WRAPPER,
            keys=_KEYS | {_LAYER: ConfigKey(_LAYER, default=-2)},
            constants={**_IN_WRAPPER.constants, "vision_feature_select_strategy": "full"},
            claims=lambda own: own.get("model_type") == "pixtral",
        ),
        _IN_MMPROJ,
    ),
)
_OCR_ROWS = under("model.vision_encoder.", _ROWS) | under("model.vision_projection.", _PROJECTOR)
_OCR_TOWER = replace(
    MERGING_TOWER,
    spellings=(
        replace(_MERGING, rows=_OCR_ROWS),
        replace(_IN_MMPROJ, projector="lightonocr", keys=_MERGING_KEYS, token_rows={}),
    ),
)

WRAPPERS = [
    Multimodal(
        "mistral3",
        "Mistral3ForConditionalGeneration",
        MISTRAL.name,
        OUTSIDE,
        (MERGING_TOWER,),
        {"image_token_index": "[IMG]"},
        any_text=True,
    ),
    Multimodal(
        "llava",
        "LlavaForConditionalGeneration",
        LLAMA.name,
        OUTSIDE,
        (_PLAIN_TOWER,),
        {"image_token_index": "[IMG]"},
        any_text=True,
    ),
    Multimodal(
        "lighton_ocr",
        "LightOnOcrForConditionalGeneration",
        QWEN3.name,
        INSIDE,
        (_OCR_TOWER,),
        {"image_token_id": "<|image_pad|>"},
        any_text=True,
    ),
]
