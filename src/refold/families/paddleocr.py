"""PaddleOCR-VL: a Llama with rotary sections, and a SigLIP tower with rotary positions."""

from refold.families.common import qwen_vision as qwen
from refold.families.common import vision
from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import rope_sections
from refold.families.common.multimodal import (
    PROCESSOR,
    Alone,
    InMmproj,
    InWrapper,
    Multimodal,
    with_sections,
)
from refold.families.llama import LLAMA
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, whole, written
from refold.model.mapping.table import under
from refold.model.part import Tower
from refold.model.parts.norms import FINAL_NORM, LAYER_NORMS, norm
from refold.model.parts.vision import PATCHES, patch_positions

PADDLEOCR = Family(
    "paddleocr_vl_text",
    "PaddleOCRTextModel",
    LLAMA.tower,
    defaults(vocab=103424, hidden=1024, ff=3072, layers=18, heads=16, kv_heads=2, head_dim=128)
    | defaults({}, context=131072, rms_norm_eps=1e-5, rope_theta=5e5, tied=True, use_bias=False),
    (
        InGguf("paddleocr", {}, {"rope.dimension_sections": rope_sections(interleaved=False)}),
        Alone(LLAMA),
    ),
    derive=lambda facts: with_sections(facts, 16, 24, 24),
)

_AREAS = {"min_pixels": 384 * 384, "max_pixels": 1536 * 1536}
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_IN_WRAPPER = InWrapper(
    under("visual.vision_model.", vision.CLIP_ROWS)
    | under("mlp_AR.", {"pre_norm": "merge_norm", "linear_1": "project_up", "linear_2": "project"}),
    {**vision.PIXEL_KEYS, f"{PROCESSOR}.patch_size": vision.repeated("patch_size")}
    | {
        f"{PROCESSOR}.{area}": ConfigKey(area, int, older=(f"{PROCESSOR}.size.{edge}",))
        for area, edge in _EDGES.items()
    },
    {f"{PROCESSOR}.image_processor_type": "PaddleOCRVLImageProcessor"},
    unused=tuple(f"visual.vision_model.{end}" for end in ("head.", "embeddings.packing_position")),
)
_IN_MMPROJ = InMmproj(
    "paddleocr",
    {**vision.MMPROJ_ROWS, "mm.input_norm": "merge_norm", "mm.1": "project_up", "mm.2": "project"},
    {**vision.MMPROJ_KEYS, **{f"vision.image_{area}": whole(area) for area in _AREAS}}
    | {"vision.image_size": written(lambda facts: int(facts["max_pixels"] ** 0.5))}
    | {
        "v.position_embd.weight": vision.measured(
            "image_size", lambda shape, facts: round(shape[0] ** 0.5) * facts["patch_size"]
        )
    },
)
TOWER = Family(
    "paddleocr_vl_vision",
    "PaddleOCRVisionModel",
    Tower(
        (PATCHES, patch_positions(), LAYER_NORMS),
        vision.PLAIN_LAYER,
        (FINAL_NORM, norm("merge_norm"), qwen.MERGER),
    ),
    defaults(vision.SIGLIP_DEFAULTS, hidden=1152, ff=4304, layers=27, heads=16, patch_size=14)
    | {"image_size": 384, "spatial_merge_size": 2, "rope_theta": 1e4, **_AREAS},
    (_IN_WRAPPER, _IN_MMPROJ),
    biases={f"patch {vision.LAYER_BIASES} final_norm merge_norm project_up project": True},
)
_IDS = {"image_token_id": "<|IMAGE_PLACEHOLDER|>", "vision_start_token_id": "<|IMAGE_START|>"}

FAMILIES = [PADDLEOCR]
WRAPPERS = [
    Multimodal(
        "paddleocr_vl",
        "PaddleOCRVLForConditionalGeneration",
        PADDLEOCR.name,
        (),
        (TOWER,),
        _IDS,
        loaded_as=(("model.projector.", "mlp_AR."),),
    )
]
