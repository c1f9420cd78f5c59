"""Kimi K2.5's vision tower. Its rotary pairs alternate between columns and rows."""

from refold.families.common import vision
from refold.families.common.defaults import defaults
from refold.families.common.multimodal import (
    OUTSIDE,
    PROCESSOR,
    WIDTH,
    InMmproj,
    InWrapper,
    Multimodal,
)
from refold.model.family import Family
from refold.model.mapping.config_map import written
from refold.model.mapping.table import Table, join, order, overlay, shaped, under
from refold.model.part import Part, Size, Tower, roles
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, FINAL_NORM, MLP_NORM, norm
from refold.model.parts.vision import PATCHES, attention_with_axes, projector
from refold.model.traits import Trait

_HEIGHT, _WIDTH, _EPS = "pos_emb_height", "pos_emb_width", "projection_layer_norm_eps"
_POSITIONS = Part(
    roles(Trait.LOOKUP | Trait.FLOAT32, positions="row col | hidden"),
    {"row": _HEIGHT, "col": _WIDTH, "hidden": "hidden_size"},
)
_GRID = shaped("positions", "row | col | hidden")
_ROWS: Table = {
    "patch_embed.proj": vision.PATCH,
    "patch_embed.pos_emb": _GRID,
    "encoder.blocks.{layer}.norm0": "attn_norm",
    "encoder.blocks.{layer}.wqkv": join("q k v"),
    "encoder.blocks.{layer}.wo": "o",
    "encoder.blocks.{layer}.norm1": "mlp_norm",
    "encoder.blocks.{layer}.mlp.fc0": "up",
    "encoder.blocks.{layer}.mlp.fc1": "down",
    "encoder.final_layernorm": "final_norm",
}
_PROJECTOR = {"pre_norm": "merge_norm", "proj.0": "project_up", "proj.2": "project"}
_IN_WRAPPER = InWrapper(
    under("vision_tower.", _ROWS) | under("mm_projector.", _PROJECTOR),
    {**vision.PIXEL_KEYS, _EPS: _EPS, "projection_hidden_size": vision.repeated("hidden_size")},
    {f"{PROCESSOR}.image_processor_type": "Kimi_K25ImageProcessor"},
)
_MMPROJ_ROWS: Table = {
    "v.position_embd": _GRID,
    "v.blk.{layer}.attn_qkv": order(join("q k v"), "direction freq"),
    "mm.input_norm": "merge_norm",
    "mm.1": "project_up",
    "mm.2": "project",
}
_IN_MMPROJ = InMmproj(
    "kimik25",
    overlay(vision.MMPROJ_ROWS, _MMPROJ_ROWS),
    {
        **vision.MMPROJ_KEYS,
        "vision.image_size": written(lambda facts: facts[_HEIGHT] * facts["patch_size"]),
        "vision.attention.layer_norm_epsilon": written(1e-5),
        "vision.projector.scale_factor": written(2),
        "v.position_embd.weight": vision.dimensions(_HEIGHT, _WIDTH),
    },
)
_AXES: dict[str, Size] = {"freq": lambda facts: facts["head_dim"] // 4, "direction": 2}


def _merged(facts: dict[str, int]) -> int:
    return 4 * facts["hidden_size"]


TOWER = Family(
    "kimi_k25_vision",
    "Kimi_K25VisionModel",
    Tower(
        (PATCHES, _POSITIONS),
        (ATTN_NORM, attention_with_axes("freq direction half", _AXES), MLP_NORM, mlp(gated=False)),
        (FINAL_NORM, norm("merge_norm"), projector(_merged, _merged, WIDTH)),
    ),
    defaults(vision.SIGLIP_DEFAULTS, without="layer_norm_eps", hidden=1152, ff=4304, layers=27)
    | defaults({}, heads=16, patch_size=14, merge_kernel_size=[2, 2], rope_theta=1e4)
    | {_HEIGHT: 64, _WIDTH: 64, _EPS: 1e-5},
    (_IN_WRAPPER, _IN_MMPROJ),
    biases={f"patch {vision.LAYER_BIASES} final_norm merge_norm project_up project": True},
)
_LOADED_PROJECTOR = (
    ("model.mm_projector.in_proj.", "mm_projector.proj.0."),
    ("model.mm_projector.out_proj.", "mm_projector.proj.2."),
)

WRAPPERS = [
    Multimodal(
        "kimi_k25",
        "Kimi_K25ForConditionalGeneration",
        "deepseek_v3",
        OUTSIDE,
        (TOWER,),
        {"image_token_id": "<|media_pad|>"},
        any_text=True,
        also_saved=(("model.layers.", "language_model.model.blocks."),),
        loaded_as=_LOADED_PROJECTOR,
    )
]
