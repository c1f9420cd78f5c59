"""The vision tower of Qwen3-VL, some of whose layers have a merger of their own, and Qwen3.5's."""

import math
from dataclasses import replace

from refold.families.qwen3_5 import QWEN3_5
from refold.families.qwen3_5_moe import QWEN3_5_MOE
from refold.spellings import (
    INSIDE,
    OUTSIDE,
    ConfigKey,
    Document,
    Family,
    Multimodal,
    Spelling,
    hf,
    join,
    lookup,
    mlx,
    ollama,
    parts,
    qwen_vision,
    shaped,
    shared,
    vision,
    written,
)

_TAP = (
    parts.norm_over("tap_norm", qwen_vision.MERGED),
    parts.projector(qwen_vision.MERGED, qwen_vision.MERGED, "text_hidden_size", "tap"),
)
_FLAGS = ConfigKey(
    "deepstack_visual_indexes",
    list,
    [],
    encode=lambda facts: [
        layer in facts["deepstack_visual_indexes"] for layer in range(facts["num_hidden_layers"])
    ],
    decode=lambda flags, _: {
        "deepstack_visual_indexes": [layer for layer, flag in enumerate(flags) if flag]
    },
)


def _count_taps(config: Document) -> int:
    tapped = lookup(config, "vision_config.deepstack_visual_indexes", [8, 16, 24])
    return len(tapped) if isinstance(tapped, list) else 0


_MLX = Spelling(
    engine="mlx_vlm/models/qwen3_vl/vision.py",
    rows=shared(
        {
            **qwen_vision.MLX_ROWS,
            "vision_tower.pos_embed": "positions",
            "vision_tower.blocks.{layer}.mlp.linear_fc1": "up",
            "vision_tower.blocks.{layer}.mlp.linear_fc2": "down",
            "vision_tower.deepstack_merger_list.{nth}.norm": "tap_norm",
            "vision_tower.deepstack_merger_list.{nth}.linear_fc1": "tap_up",
            "vision_tower.deepstack_merger_list.{nth}.linear_fc2": "tap",
            "vision_tower.merger.norm": "final_norm",
            "vision_tower.merger.linear_fc1": "project_up",
            "vision_tower.merger.linear_fc2": "project",
        }
    ),
    keys={"vision_config.model_type": written("qwen3_vl")},
    assumes={"hidden_act": vision.TANH_GELU, "rope_theta": 10000.0},
)

_OLLAMA = Spelling(
    engine="convert/convert_qwen3vl.go",
    rows=shared(
        {
            "v.patch_embed": shaped(
                join("patch next_patch", per="color", inputs=True), "hidden color | ... | row | col"
            ),
            "v.pos_embed": "positions",
            "v.blk.{layer}.norm1": "attn_norm",
            "v.blk.{layer}.attn_q": "q",
            "v.blk.{layer}.attn_k": "k",
            "v.blk.{layer}.attn_v": "v",
            "v.blk.{layer}.attn_out": "o",
            "v.blk.{layer}.norm2": "mlp_norm",
            "v.blk.{layer}.mlp.linear_fc1": "up",
            "v.blk.{layer}.mlp.linear_fc2": "down",
            "v.deepstack_merger.{nth}.norm": "tap_norm",
            "v.deepstack_merger.{nth}.linear_fc1": "tap_up",
            "v.deepstack_merger.{nth}.linear_fc2": "tap",
            "v.merger.norm": "final_norm",
            "v.merger.linear_fc1": "project_up",
            "v.merger.linear_fc2": "project",
        }
    ),
    keys={
        **ollama.QWEN_TOWER_KEYS,
        "v.blk.0.mlp.linear_fc1.weight": vision.dimensions("intermediate_size"),
        "v.pos_embed.weight": vision.dimensions("num_position_embeddings"),
        "vision.deepstack_visual_indexes": "deepstack_visual_indexes",
    },
)

_MEGATRON = Spelling(
    engine="Megatron-Bridge, models/qwen_vl/modelling_qwen3_vl/vision_model.py",
    rows=shared(
        {
            "vision_model.patch_embed.proj": shaped(
                join("patch next_patch", per="color", inputs=True),
                "hidden | color | ... | row | col",
            ),
            "vision_model.pos_embed": "positions",
            "vision_model.decoder.layers.{layer}.input_layernorm": "attn_norm",
            "vision_model.decoder.layers.{layer}.self_attention.linear_qkv": join(
                "q k v", per="group"
            ),
            "vision_model.decoder.layers.{layer}.self_attention.linear_proj": "o",
            "vision_model.decoder.layers.{layer}.pre_mlp_layernorm": "mlp_norm",
            "vision_model.decoder.layers.{layer}.mlp.linear_fc1": "up",
            "vision_model.decoder.layers.{layer}.mlp.linear_fc2": "down",
            "vision_model.decoder.deepstack_merger_list.{nth}.patch_norm": "tap_norm",
            "vision_model.decoder.deepstack_merger_list.{nth}.linear_fc1": "tap_up",
            "vision_model.decoder.deepstack_merger_list.{nth}.linear_fc2": "tap",
            "vision_model.merger.patch_norm": "final_norm",
            "vision_model.merger.linear_fc1": "project_up",
            "vision_model.merger.linear_fc2": "project",
        }
    ),
    assumes={"hidden_act": vision.TANH_GELU, "rope_theta": 10000.0},
)


TOWER_3_5 = Family(
    name="qwen3_5_vision",
    architecture="Qwen3_5VisionModel",
    tower=parts.Tower(
        (parts.FRAME_PATCHES, parts.patch_positions("num_position_embeddings")),
        vision.PLAIN_LAYER,
        (parts.FINAL_NORM, qwen_vision.MERGER),
    ),
    defaults={
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 16,
        "rope_theta": 10000.0,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "hidden_act": "gelu_pytorch_tanh",
        "num_hidden_layers": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_position_embeddings": 2304,
    },
    biases={"patch attn_norm q k v o mlp_norm up down final_norm project_up project": True},
    renamed={
        "depth": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "in_channels": "num_channels",
    },
    section="vision_config",
    hf=Spelling(
        rows={
            **qwen_vision.HF_ROWS,
            "model.visual.pos_embed": "positions",
            "model.visual.blocks.{layer}.mlp.linear_fc1": "up",
            "model.visual.blocks.{layer}.mlp.linear_fc2": "down",
            "model.visual.merger.norm": "final_norm",
            "model.visual.merger.linear_fc1": "project_up",
            "model.visual.merger.linear_fc2": "project",
        },
        keys={
            **qwen_vision.HF_KEYS,
            "vision_config.out_hidden_size": written(lambda facts: facts["text_hidden_size"]),
            "preprocessor.image_processor_type": written("Qwen2VLImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="qwen3vl_merger",
        engine="tools/mtmd/models/qwen3vl.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "mm.0": "project_up",
            "mm.2": "project",
            "v.patch_embd.weight.1{|}": shaped("next_patch", "hidden | color | row | col"),
            "v.blk.{layer}.attn_qkv": join("q k v"),
        },
        keys={
            **qwen_vision.MMPROJ_KEYS,
            "vision.image_size": written(
                lambda f: math.isqrt(f["num_position_embeddings"]) * f["patch_size"]
            ),
            "v.position_embd.weight": vision.dimensions("num_position_embeddings"),
            "vision.spatial_merge_size": written(2),
        },
    ),
    mlx=replace(
        _MLX,
        keys={
            "vision_config.model_type": written("qwen3_5"),
            "vision_config.deepstack_visual_indexes": written([]),
        },
    ),
    ollama=_OLLAMA,
    megatron=_MEGATRON,
)

TOWER = Family(
    name="qwen3_vl_vision",
    architecture="Qwen3VLVisionModel",
    tower=replace(
        TOWER_3_5.tower,
        layer=(
            vision.PLAIN_LAYER,
            parts.When(lambda f: f[parts.LAYER] in f["deepstack_visual_indexes"], _TAP),
        ),
    ),
    defaults={
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 16,
        "rope_theta": 10000.0,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "hidden_act": "gelu_pytorch_tanh",
        "num_hidden_layers": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    },
    biases={
        "patch attn_norm q k v o mlp_norm up down final_norm project_up project": True,
        "tap_norm tap_up tap": True,
    },
    renamed={
        "depth": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "in_channels": "num_channels",
    },
    section="vision_config",
    hf=Spelling(
        rows={
            **qwen_vision.HF_ROWS,
            "model.visual.pos_embed": "positions",
            "model.visual.blocks.{layer}.mlp.linear_fc1": "up",
            "model.visual.blocks.{layer}.mlp.linear_fc2": "down",
            "model.visual.deepstack_merger_list.{nth}.norm": "tap_norm",
            "model.visual.deepstack_merger_list.{nth}.linear_fc1": "tap_up",
            "model.visual.deepstack_merger_list.{nth}.linear_fc2": "tap",
            "model.visual.merger.norm": "final_norm",
            "model.visual.merger.linear_fc1": "project_up",
            "model.visual.merger.linear_fc2": "project",
        },
        keys={
            **qwen_vision.HF_KEYS,
            "vision_config.out_hidden_size": written(lambda facts: facts["text_hidden_size"]),
            "preprocessor.image_processor_type": written("Qwen2VLImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="qwen3vl_merger",
        engine="tools/mtmd/models/qwen3vl.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "mm.0": "project_up",
            "mm.2": "project",
            "v.patch_embd.weight.1{|}": shaped("next_patch", "hidden | color | row | col"),
            "v.blk.{layer}.attn_qkv": join("q k v"),
            "v.deepstack.{layer}.norm": "tap_norm",
            "v.deepstack.{layer}.fc1": "tap_up",
            "v.deepstack.{layer}.fc2": "tap",
        },
        keys={
            **qwen_vision.MMPROJ_KEYS,
            "vision.image_size": written(
                lambda f: math.isqrt(f["num_position_embeddings"]) * f["patch_size"]
            ),
            "v.position_embd.weight": vision.dimensions("num_position_embeddings"),
            "vision.spatial_merge_size": written(2),
            "vision.is_deepstack_layers": _FLAGS,
        },
    ),
    mlx=_MLX,
    ollama=_OLLAMA,
    megatron=_MEGATRON,
)

WRAPPERS = [
    Multimodal(
        name="qwen3_vl",
        architecture="Qwen3VLForConditionalGeneration",
        releases=("Qwen3-VL",),
        text="qwen3_vl_text",
        prefixes=INSIDE,
        released_widths=(1024, 1152),
        towers=(TOWER,),
        tokens=qwen_vision.TOKENS,
        text_facts={"num_deepstack_layers": _count_taps},
        mlx={
            "qwen3_vl_text": Spelling(
                engine="mlx_vlm/models/qwen3_vl/language.py",
                rows=hf.DECODER,
                prefixes=OUTSIDE,
                keys={"rope_scaling": written(mlx.rope_sections)},
                assumes={"attention_bias": False},
            )
        },
    ),
    Multimodal(
        name="qwen3_vl_moe",
        architecture="Qwen3VLMoeForConditionalGeneration",
        releases=("Qwen3-VL MoE",),
        text="qwen3_vl_moe_text",
        prefixes=INSIDE,
        released_widths=(1152,),
        towers=(
            replace(
                TOWER,
                name="qwen3_vl_moe_vision",
                mlx=replace(_MLX, keys={"vision_config.model_type": written("qwen3_vl_moe")}),
            ),
        ),
        tokens=qwen_vision.TOKENS,
        text_facts={"num_deepstack_layers": _count_taps},
        mlx={
            "qwen3_vl_moe_text": Spelling(
                engine="mlx_vlm/models/qwen3_vl_moe/language.py",
                rows=hf.DECODER | hf.ROUTER | mlx.EXPERTS,
                prefixes=OUTSIDE,
                types={"router": mlx.EIGHT_BITS},
                keys={"rope_scaling": written(mlx.rope_sections), "norm_topk_prob": written(True)},
                assumes={"attention_bias": False},
            )
        },
    ),
    Multimodal(
        name="qwen3_5",
        architecture="Qwen3_5ForConditionalGeneration",
        releases=("Qwen3.5",),
        text="qwen3_5_text",
        prefixes=INSIDE,
        released_widths=(768, 1024, 1152),
        towers=(TOWER_3_5,),
        tokens=qwen_vision.TOKENS,
        mlx={
            QWEN3_5.name: mlx.in_vlm(
                QWEN3_5, "mlx_vlm/models/qwen3_5/language.py", rope_scalings=("yarn",)
            )
        },
    ),
    Multimodal(
        name="qwen3_5_moe",
        architecture="Qwen3_5MoeForConditionalGeneration",
        releases=("Qwen3.5 MoE",),
        text="qwen3_5_moe_text",
        prefixes=INSIDE,
        released_widths=(1152,),
        towers=(replace(TOWER_3_5, name="qwen3_5_moe_vision"),),
        tokens=qwen_vision.TOKENS,
        mlx={
            QWEN3_5_MOE.name: mlx.in_vlm(
                QWEN3_5_MOE, "mlx_vlm/models/qwen3_5_moe/language.py", rope_scalings=("yarn",)
            )
        },
    ),
]
