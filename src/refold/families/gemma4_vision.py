"""Gemma 4's vision tower: Gemma's own layers, over patches of an image of any shape."""

from refold.families import gemma4_audio
from refold.families.common import vision
from refold.families.common.clamps import CLAMPED, clamps, inside_modules, with_bounds
from refold.families.common.defaults import defaults
from refold.families.common.multimodal import (
    INSIDE,
    PROCESSOR,
    WIDTH,
    InMmproj,
    InWrapper,
    Multimodal,
)
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, Facts, real, whole, written
from refold.model.mapping.table import only, order, overlay, shaped, under
from refold.model.part import Part, Tower, When, roles
from refold.model.parts.attention import attention
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, ATTN_OUT_NORM, MLP_NORM, MLP_OUT_NORM, RMS_NORMS
from refold.model.parts.vision import PATCHES, linear
from refold.model.traits import Trait

_SIDE, _POOL, _STANDARD = "position_embedding_size", "pooling_kernel_size", "standardize"
_POSITIONS = Part(
    roles(Trait.LOOKUP | Trait.FLOAT32, positions="direction position | hidden"),
    {"direction": 2, "position": _SIDE, "hidden": "hidden_size"},
)
_STANDARDS = Part(roles(mean="hidden", scale="hidden"), {"hidden": "hidden_size"})
_TABLES = shaped("positions", "direction | position | hidden")
_LINEARS = {f"self_attn.{role}_proj": role for role in "qkvo"}
_LINEARS |= {f"mlp.{role}_proj": role for role in ("gate", "up", "down")}
_LAYER_ROWS = {
    **inside_modules(_LINEARS),
    "input_layernorm": "attn_norm",
    "self_attn.q_norm": "q_norm",
    "self_attn.k_norm": "k_norm",
    "post_attention_layernorm": "attn_out_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_out_norm",
}
_IN_WRAPPER = InWrapper(
    {
        **under("model.vision_tower.encoder.layers.{layer}.", _LAYER_ROWS),
        "model.vision_tower.patch_embedder.input_proj": order("patch", "row col color"),
        "model.vision_tower.patch_embedder.position_embedding_table{|}": _TABLES,
        "model.vision_tower.std_bias{|}": "mean",
        "model.vision_tower.std_scale{|}": "scale",
        "model.embed_vision.embedding_projection": "project",
    },
    {**vision.PIXEL_KEYS}
    | {f"{PROCESSOR}.{key}": vision.repeated(key) for key in ("patch_size", _POOL)},
    {f"{PROCESSOR}.image_processor_type": "Gemma4ImageProcessor"},
)


def _heads(heads: int, facts: Facts) -> Config:
    counts = {"num_attention_heads": heads, "num_key_value_heads": heads}
    return counts | {"head_dim": facts["hidden_size"] // heads}


_IN_MMPROJ = InMmproj(
    "gemma4v",
    overlay(vision.MMPROJ_ROWS, {"v.position_embd": _TABLES, "mm.input_projection": "project"})
    | with_bounds(only(vision.MMPROJ_ROWS, list(_LINEARS.values())))
    | {"v.std_bias{|}": "mean", "v.std_scale{|}": "scale"},
    {
        **vision.MMPROJ_KEYS,
        "use_gelu": written(True),  # llama.cpp's converter leaves it out, by mistake
        "vision.image_size": written(224),
        "vision.attention.head_count": ConfigKey(
            "num_attention_heads", int, required=True, decode=_heads
        ),
        "vision.attention.layer_norm_epsilon": real("rms_norm_eps"),
        "vision.projector.scale_factor": whole(_POOL),
        "v.position_embd.weight": vision.measured(_SIDE, lambda shape, _: shape[1]),
        "v.std_bias": vision.present(_STANDARD),
        "v.blk.0.attn_q.input_min": vision.present(CLAMPED),
    },
)
_ATTENTION = (ATTN_NORM, attention(qk_norm="shared", positions=()), ATTN_OUT_NORM)
TOWER = Family(
    "gemma4_vision",
    "Gemma4VisionModel",
    Tower(
        (PATCHES, _POSITIONS, RMS_NORMS),
        (_ATTENTION, MLP_NORM, mlp(), MLP_OUT_NORM, clamps(_LINEARS)),
        (When(_STANDARD, _STANDARDS), linear("project", "hidden_size", WIDTH)),
    ),
    defaults(vision.SIGLIP_DEFAULTS, without="layer_norm_eps", layers=16, kv_heads=12, head_dim=64)
    | {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "rms_norm_eps": 1e-6, "rope_theta": 100.0}
    | {_SIDE: 10240, _POOL: 3, _STANDARD: False, CLAMPED: False},
    (_IN_WRAPPER, _IN_MMPROJ),
    renamed={"hidden_activation": "hidden_act"},
)
_IDS = {"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>"}
_IDS |= {"boa_token_id": "<|audio>", "eoa_token_index": "<audio|>", "audio_token_id": "<|audio|>"}
_TOWERS = (TOWER, gemma4_audio.TOWER)

WRAPPERS = [
    Multimodal("gemma4", "Gemma4ForConditionalGeneration", "gemma4_text", INSIDE, _TOWERS, _IDS)
]
