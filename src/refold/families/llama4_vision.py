"""Llama 4's vision tower, whose patches go through an MLP in squares, and then a projection."""

from refold.families.common import vision
from refold.families.common.defaults import defaults
from refold.families.common.gguf import Limit
from refold.families.common.multimodal import (
    OUTSIDE,
    PROCESSOR,
    WHOLE_PROCESSOR,
    WIDTH,
    InMmproj,
    InWrapper,
    Multimodal,
)
from refold.model.config import ABSENT
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, written
from refold.model.mapping.table import Table, under
from refold.model.part import Tower
from refold.model.parts.norms import FINAL_NORM, norm
from refold.model.parts.vision import (
    CLASS_TOKEN,
    PATCHES,
    linear,
    patch_count,
    patch_positions,
    projector,
)

_RATIO = "pixel_shuffle_ratio"
_IN, _OUT, _LAST = "projector_input_dim", "projector_output_dim", "vision_output_dim"
_ROWS: Table = {
    "class_embedding{|}": "class_token",
    "positional_embedding_vlm{|}": "positions",
    "patch_embedding.linear": "patch",
    "layernorm_pre": "first_norm",
    "model.layers.{layer}.input_layernorm": "attn_norm",
    **{f"model.layers.{{layer}}.self_attn.{role}_proj": role for role in "qkvo"},
    "model.layers.{layer}.post_attention_layernorm": "mlp_norm",
    "model.layers.{layer}.mlp.fc1": "up",
    "model.layers.{layer}.mlp.fc2": "down",
    "layernorm_post": "final_norm",
    "vision_adapter.mlp.fc1": "adapt_up",
    "vision_adapter.mlp.fc2": "adapt",
}
_IN_WRAPPER = InWrapper(
    under("vision_model.", _ROWS) | {"multi_modal_projector.linear_1": "project"},
    {**vision.PIXEL_KEYS, f"{PROCESSOR}.size": vision.square("height", "width")}
    | {f"{WHOLE_PROCESSOR}.{key}": vision.repeated(key) for key in ("patch_size", _RATIO)},
    {f"{PROCESSOR}.image_processor_type": "Llama4ImageProcessor"},
)
_BY_COLUMNS = Limit(
    lambda _: True,
    "gives the tokens of a tile column by column, and transformers row by row",
    refuses=False,
)
_IN_MMPROJ = InMmproj(
    "llama4",
    {**vision.MMPROJ_ROWS, "v.patch_embd": "patch", "mm.model.fc": "project"}
    | {"mm.model.mlp.1": "adapt_up", "mm.model.mlp.2": "adapt"},
    {
        **vision.MMPROJ_KEYS,
        "vision.attention.layer_norm_epsilon": written(1e-5),
        "vision.projector.scale_factor": ConfigKey(
            _RATIO, int, encode=lambda f: round(1 / f[_RATIO]), decode=lambda n, _: {_RATIO: 1 / n}
        ),
        "mm.model.mlp.2.weight": ConfigKey(
            encode=lambda _: ABSENT, decode=lambda s, _: dict.fromkeys((_IN, _OUT, _LAST), s[0])
        ),
    },
    limits=(_BY_COLUMNS,),
)
TOWER = Family(
    "llama4_vision_model",
    "Llama4VisionModel",
    Tower(
        (PATCHES, CLASS_TOKEN, patch_positions(lambda f: patch_count(f) + 1), norm("first_norm")),
        vision.PLAIN_LAYER,
        (
            FINAL_NORM,
            projector("intermediate_size", _IN, _OUT, "adapt"),
            linear("project", _LAST, WIDTH),
        ),
    ),
    defaults(vision.HALF_PIXELS, hidden=768, ff=5632, layers=34, heads=16, num_channels=3)
    | {"image_size": 448, "patch_size": 14, "hidden_act": "gelu", "rope_theta": 1e4, _RATIO: 0.5}
    | {_IN: 4096, _OUT: 4096, _LAST: 7680},
    (_IN_WRAPPER, _IN_MMPROJ),
    biases={f"first_norm {vision.LAYER_BIASES} final_norm": True},
)
_IDS = {"boi_token_index": "<|image_start|>", "eoi_token_index": "<|image_end|>"}
_IDS |= {"image_token_index": "<|patch|>"}

WRAPPERS = [
    Multimodal("llama4", "Llama4ForConditionalGeneration", "llama4_text", OUTSIDE, (TOWER,), _IDS)
]
