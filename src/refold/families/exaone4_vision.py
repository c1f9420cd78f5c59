"""The vision tower of EXAONE 4.5: Qwen2.5-VL's, with grouped heads."""

from refold.families.qwen2_vision import TOWER_2_5
from refold.spellings import (
    INSIDE,
    Family,
    Multimodal,
    Spelling,
    int_key,
    join,
    qwen_vision,
    shaped,
    vision,
    written,
)

_GGUF = TOWER_2_5.spelling("gguf")

TOWER = Family(
    name="exaone4_5_vision",
    architecture="Exaone4_5_VisionModel",
    tower=TOWER_2_5.tower,
    defaults={
        **TOWER_2_5.defaults,
        "num_key_value_heads": 8,
        "min_pixels": 3136,
        "max_pixels": 1003520,
    },
    biases=TOWER_2_5.biases,
    renamed=TOWER_2_5.renamed,
    section="vision_config",
    hf=Spelling(
        rows={
            **qwen_vision.HF_ROWS,
            "model.visual.blocks.{layer}.mlp.gate_proj": "gate",
            "model.visual.blocks.{layer}.mlp.up_proj": "up",
            "model.visual.blocks.{layer}.mlp.down_proj": "down",
            "model.visual.merger.ln_q": "final_norm",
            "model.visual.merger.mlp.0": "project_up",
            "model.visual.merger.mlp.2": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            **vision.AREA_KEYS,
            "vision_config.out_hidden_size": written(lambda facts: facts["text_hidden_size"]),
            "preprocessor.patch_size": vision.repeated("patch_size"),
            "preprocessor.image_processor_type": written("Qwen2VLImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="exaone4_5",
        engine="tools/mtmd/models/exaone4_5.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.patch_embd.weight.1{|}": shaped("next_patch", "hidden | color | row | col"),
            "v.blk.{layer}.attn_qkv": join("q k v"),
            "mm.0": "project_up",
            "mm.2": "project",
        },
        keys={
            **_GGUF.keys,
            **vision.MMPROJ_AREA_KEYS,
            "vision.attention.head_count_kv": int_key("num_key_value_heads", required=True),
        },
        assumes=vision.OBLONG_MLP,
    ),
)

WRAPPERS = [
    Multimodal(
        name="exaone4_5",
        architecture="Exaone4_5_ForConditionalGeneration",
        releases=("EXAONE 4.5",),
        text="exaone4",
        prefixes=INSIDE,
        towers=(TOWER,),
        tokens={"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"},
    ),
]
