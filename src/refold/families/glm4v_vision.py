"""The vision towers of GLM-4V and GLM-OCR: Qwen's, with a convolution before a gated merger."""

from dataclasses import replace

from refold.families.common import qwen_vision as qwen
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
from refold.model.mapping.config_map import real
from refold.model.mapping.table import Table, overlay, shaped, under
from refold.model.part import Part, Parts, Size, Tower, roles
from refold.model.parts.attention import attention
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, FINAL_NORM, MLP_NORM, RMS_NORMS, norm
from refold.model.parts.vision import FRAME_PATCHES, linear, norm_over, patch_positions, projector
from refold.model.traits import Trait

_FF, _BIAS = "intermediate_size", "attention_bias"
_KERNEL = shaped("merge", "outputs | hidden | row | col")
_ROWS: Table = {
    **qwen.ROWS,
    **qwen.GATED_MLP,
    "embeddings.position_embedding": "positions",
    "post_conv_layernorm": "patch_norm",
    "blocks.{layer}.attn.q_norm": "q_norm",
    "blocks.{layer}.attn.k_norm": "k_norm",
    "post_layernorm": "final_norm",
    "downsample": _KERNEL,
    "merger.proj": "mix",
    "merger.post_projection_norm": "mix_norm",
    "merger.gate_proj": "project_gate",
    "merger.up_proj": "project_up",
    "merger.down_proj": "project",
}
_MMPROJ_ROWS: Table = {
    **qwen.FUSED_QKV,
    "v.norm_embd": "patch_norm",
    "mm.patch_merger": _KERNEL,
    "mm.model.fc": "mix",
    "mm.post_norm": "mix_norm",
    "mm.gate": "project_gate",
    "mm.up": "project_up",
    "mm.down": "project",
}
_IN_WRAPPER = InWrapper(
    under("model.visual.", _ROWS),
    qwen.KEYS | qwen.OUT_WIDTH,
    {f"{PROCESSOR}.image_processor_type": "Glm4vImageProcessor"},
)
_KEYS = {**vision.MMPROJ_KEYS, "vision.attention.layer_norm_epsilon": real("rms_norm_eps")}
_KEYS |= {"v.blk.0.attn_qkv.bias": vision.present(_BIAS)}
_IN_MMPROJ = InMmproj("glm4v", overlay(qwen.MMPROJ_ROWS, _MMPROJ_ROWS), _KEYS)


def _merger(inner: Size) -> Parts:
    axes: dict[str, Size] = {"outputs": WIDTH, "hidden": "hidden_size", "row": 2, "col": 2}
    merge = Part(roles(Trait.FLOAT32, merge="outputs | hidden row col"), axes)
    mix = linear("mix", WIDTH, WIDTH), norm_over("mix_norm", WIDTH)
    return (
        FINAL_NORM,
        merge,
        mix,
        linear("project_gate", WIDTH, inner),
        projector(WIDTH, inner, WIDTH),
    )


TOWER = Family(
    "glm4v_vision",
    "Glm4vVisionModel",
    Tower(
        (FRAME_PATCHES, norm("patch_norm"), patch_positions(), RMS_NORMS),
        (ATTN_NORM, attention(positions=()), MLP_NORM, mlp(WIDTH)),
        _merger(_FF),
    ),
    {**qwen.DEFAULTS, **vision.CLIP_PIXELS, "num_hidden_layers": 24, "num_attention_heads": 12}
    | {"hidden_size": 1536, _FF: 13696, "image_size": 336, "hidden_act": "silu"}
    | {"rms_norm_eps": 1e-5},
    (
        _IN_WRAPPER,
        replace(_IN_MMPROJ, keys=_KEYS | {"mm.up.weight": vision.dimensions(_FF)}),
    ),
    biases={"patch merge mix_norm": True, "q k v": _BIAS},
    renamed=qwen.RENAMED,
)
_OCR_TOWER = replace(
    TOWER,
    architecture="GlmOcrVisionModel",
    tower=Tower(
        (FRAME_PATCHES, RMS_NORMS),
        (ATTN_NORM, attention(qk_norm="shared", positions=()), MLP_NORM, mlp()),
        _merger(lambda facts: facts[WIDTH] * facts["num_channels"]),
    ),
    defaults={**TOWER.defaults, "num_attention_heads": 16, "hidden_size": 1024, _FF: 4096}
    | {_BIAS: True},
    spellings=(_IN_WRAPPER, _IN_MMPROJ),
    biases={"patch merge mix_norm": True, "q k v o gate up down": _BIAS},
)
_IDS = {"image_token_id": "<|image|>", "video_token_id": "<|video|>"}
_IDS |= {f"{kind}_start_token_id": f"<|begin_of_{kind}|>" for kind in ("image", "video")}
_IDS |= {f"{kind}_end_token_id": f"<|end_of_{kind}|>" for kind in ("image", "video")}

WRAPPERS = [
    Multimodal(
        name,
        f"{kind}ForConditionalGeneration",
        f"{name}_text",
        INSIDE,
        (replace(tower, name=f"{name}_vision"),),
        _IDS,
    )
    for name, kind, tower in (
        ("glm4v", "Glm4v", TOWER),
        ("glm4v_moe", "Glm4vMoe", TOWER),
        ("glm_ocr", "GlmOcr", _OCR_TOWER),
    )
]
