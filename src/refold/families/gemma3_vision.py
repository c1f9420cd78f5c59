"""Gemma 3's SigLIP tower, and the projector that pools its patches."""

import math

from refold.families.common.defaults import defaults
from refold.families.common.towers import (
    IMAGES,
    PATCH,
    VISION_KEYS,
    VISION_ROWS,
    WRAPPER_KEYS,
    InMmproj,
    InWrapper,
)
from refold.mapping.config_map import ConfigKey, ConfigMap, Facts, computed
from refold.mapping.table import Table, plus, transposed, under
from refold.model.family import Family
from refold.model.part import Part, Tower, roles
from refold.model.parts.attention import attention
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, FINAL_NORM, LAYER_NORMS, MLP_NORM, norm
from refold.model.parts.vision import PATCH_POSITIONS, PATCHES
from refold.model.traits import Trait

SIGLIP_ROWS: Table = {
    "embeddings.patch_embedding": PATCH,
    "embeddings.position_embedding": "positions",
    "encoder.layers.{layer}.layer_norm1": "attn_norm",
    "encoder.layers.{layer}.self_attn.q_proj": "q",
    "encoder.layers.{layer}.self_attn.k_proj": "k",
    "encoder.layers.{layer}.self_attn.v_proj": "v",
    "encoder.layers.{layer}.self_attn.out_proj": "o",
    "encoder.layers.{layer}.layer_norm2": "mlp_norm",
    "encoder.layers.{layer}.mlp.fc1": "up",
    "encoder.layers.{layer}.mlp.fc2": "down",
    "post_layernorm": "final_norm",
}
SIGLIP_LAYER = (ATTN_NORM, attention(positions=()), MLP_NORM, mlp(gated=False))
SIGLIP_BIASES = {"patch attn_norm q k v o mlp_norm up down final_norm": True}
SWAPPED_MLP: Table = {"v.blk.{layer}.ffn_down": "up", "v.blk.{layer}.ffn_up": "down"}  # until 2025
_PROJECTOR = Part(
    roles(Trait.FLOAT32, project="text | hidden"),
    {"text": "text_hidden_size", "hidden": "hidden_size"},
)
_TOKENS = "mm_tokens_per_image"


def _side(facts: Facts) -> int:
    return int(facts["image_size"] // facts["patch_size"])


_IN_WRAPPER = InWrapper(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    (("", "language_model."),),
    under("vision_tower.vision_model.", SIGLIP_ROWS)
    | {"multi_modal_projector.mm_soft_emb_norm": "project_norm"}
    | {"multi_modal_projector.mm_input_projection_weight{|}": transposed("project")},
    texts=("gemma3_text",),
    keys=ConfigMap(
        {
            **WRAPPER_KEYS,
            _TOKENS: _TOKENS,
            f"{IMAGES}.size": computed(
                lambda f: dict.fromkeys(("height", "width"), f["image_size"]), dict
            ),
        },
        constants={f"{IMAGES}.image_processor_type": "Gemma3ImageProcessor"}
        | {"vision_config.vision_use_head": False},
    ),
    unused=("vision_tower.head.",),
)
_IN_MMPROJ = InMmproj(
    "gemma3",
    {
        **VISION_ROWS,
        "mm.soft_emb_norm": plus("project_norm", 1.0),
        "mm.input_projection": transposed("project"),
    },
    {
        **VISION_KEYS,
        "use_gelu": computed(True, bool),
        "vision.projector.scale_factor": ConfigKey(
            _TOKENS,
            int,
            4,
            encode=lambda facts: _side(facts) // math.isqrt(facts[_TOKENS]),
            decode=lambda factor, facts: {_TOKENS: (_side(facts) // factor) ** 2},
        ),
    },
    older=(SWAPPED_MLP,),
)

GEMMA3_VISION = Family(
    "siglip_vision_model",
    "SiglipVisionModel",
    Tower(
        (PATCHES, PATCH_POSITIONS, LAYER_NORMS),
        SIGLIP_LAYER,
        (FINAL_NORM, norm("project_norm"), _PROJECTOR),
    ),
    defaults({}, hidden=768, ff=3072, layers=12, heads=12, num_channels=3, image_size=224)
    | {"patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    | {_TOKENS: 256, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    (_IN_WRAPPER, _IN_MMPROJ),
    biases=SIGLIP_BIASES,
)

TOWERS = [GEMMA3_VISION]
