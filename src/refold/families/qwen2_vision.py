"""The vision towers of Qwen2-VL and Qwen2.5-VL, which adds windows, gates and RMS norms."""

from refold.spellings import (
    OUTSIDE,
    ConfigKey,
    Family,
    Multimodal,
    Spelling,
    hf,
    int_key,
    join,
    megatron,
    mlx,
    ollama,
    parts,
    qwen_vision,
    shaped,
    vision,
    written,
)

_PERIOD = ConfigKey(
    "fullatt_block_indexes",
    int,
    required=True,
    encode=lambda facts: (
        min(facts["fullatt_block_indexes"], default=facts["num_hidden_layers"]) + 1
    ),
    decode=lambda n, facts: {
        "fullatt_block_indexes": list(range(n - 1, facts["num_hidden_layers"], n))
    },
)

TOWER_2 = Family(
    name="qwen2_vl_vision",
    architecture="Qwen2VisionTransformerPretrainedModel",
    tower=parts.Tower(
        parts.FRAME_PATCHES, vision.PLAIN_LAYER, (parts.FINAL_NORM, qwen_vision.MERGER)
    ),
    defaults={
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 14,
        "rope_theta": 10000.0,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "num_hidden_layers": 32,
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "hidden_act": "quick_gelu",
    },
    biases={"attn_norm q k v o mlp_norm up down final_norm project_up project": True},
    renamed={
        "depth": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "in_channels": "num_channels",
    },
    section="vision_config",
    hf=Spelling(
        rows={
            "visual.patch_embed.proj": shaped(
                join("patch next_patch", per="color", inputs=True),
                "hidden | color | ... | row | col",
            ),
            "visual.blocks.{layer}.norm1": "attn_norm",
            "visual.blocks.{layer}.attn.qkv": join("q k v"),
            "visual.blocks.{layer}.attn.proj": "o",
            "visual.blocks.{layer}.norm2": "mlp_norm",
            "visual.merger.ln_q": "final_norm",
            "visual.merger.mlp.0": "project_up",
            "visual.merger.mlp.2": "project",
            "visual.blocks.{layer}.mlp.fc1": "up",
            "visual.blocks.{layer}.mlp.fc2": "down",
        },
        keys={
            **qwen_vision.HF_KEYS,
            # Here `hidden_size` is that of the language model.
            "vision_config.embed_dim": int_key("hidden_size", 1280),
            "vision_config.hidden_size": written(lambda facts: facts["text_hidden_size"]),
            "vision_config.mlp_ratio": ConfigKey(
                "intermediate_size",
                default=4,
                encode=lambda facts: facts["intermediate_size"] // facts["hidden_size"],
                decode=lambda ratio, facts: {
                    "intermediate_size": int(ratio * facts["hidden_size"])
                },
            ),
            "preprocessor.image_processor_type": written("Qwen2VLImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="qwen2vl_merger",
        engine="tools/mtmd/models/qwen2vl.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "mm.0": "project_up",
            "mm.2": "project",
            "v.patch_embd.weight.1{|}": shaped("next_patch", "hidden | color | row | col"),
        },
        older=(vision.SWAPPED_MLP,),
        keys={**qwen_vision.MMPROJ_KEYS, "vision.image_size": written(560)},
        assumes=vision.OBLONG_MLP,
    ),
    mlx=Spelling(
        engine="mlx_vlm/models/qwen2_vl/vision.py",
        rows={
            **qwen_vision.MLX_ROWS,
            "vision_tower.merger.ln_q": "final_norm",
            "vision_tower.merger.mlp.0": "project_up",
            "vision_tower.merger.mlp.2": "project",
            "vision_tower.blocks.{layer}.mlp.fc1": "up",
            "vision_tower.blocks.{layer}.mlp.fc2": "down",
        },
        keys={"vision_config.model_type": written("qwen2_vl")},
        assumes={"hidden_act": "quick_gelu", "rope_theta": 10000.0},
    ),
)

TOWER_2_5 = Family(
    name="qwen2_5_vl_vision",
    architecture="Qwen2_5_VisionTransformerPretrainedModel",
    tower=parts.Tower(
        parts.FRAME_PATCHES, vision.GATED_LAYER, (parts.FINAL_NORM, qwen_vision.MERGER)
    ),
    defaults={
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 14,
        "rope_theta": 10000.0,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "num_hidden_layers": 32,
        "hidden_size": 3584,
        "intermediate_size": 3420,
        "hidden_act": "silu",
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
    biases={"q k v o gate up down project_up project": True},
    renamed={
        "depth": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "in_channels": "num_channels",
    },
    section="vision_config",
    hf=Spelling(
        rows={
            "visual.patch_embed.proj": shaped(
                join("patch next_patch", per="color", inputs=True),
                "hidden | color | ... | row | col",
            ),
            "visual.blocks.{layer}.norm1": "attn_norm",
            "visual.blocks.{layer}.attn.qkv": join("q k v"),
            "visual.blocks.{layer}.attn.proj": "o",
            "visual.blocks.{layer}.norm2": "mlp_norm",
            "visual.merger.ln_q": "final_norm",
            "visual.merger.mlp.0": "project_up",
            "visual.merger.mlp.2": "project",
            "visual.blocks.{layer}.mlp.gate_proj": "gate",
            "visual.blocks.{layer}.mlp.up_proj": "up",
            "visual.blocks.{layer}.mlp.down_proj": "down",
        },
        keys={
            **qwen_vision.HF_KEYS,
            "vision_config.out_hidden_size": written(lambda facts: facts["text_hidden_size"]),
            "preprocessor.image_processor_type": written("Qwen2VLImageProcessor"),
            "vision_config.tokens_per_second": written(2),
        },
    ),
    gguf=Spelling(
        name="qwen2.5vl_merger",
        engine="tools/mtmd/models/qwen2vl.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "mm.0": "project_up",
            "mm.2": "project",
            "v.patch_embd.weight.1{|}": shaped("next_patch", "hidden | color | row | col"),
        },
        older=(vision.SWAPPED_MLP,),
        keys={
            **qwen_vision.MMPROJ_KEYS,
            "vision.image_size": written(560),
            "vision.n_wa_pattern": _PERIOD,
        },
        assumes=vision.OBLONG_MLP,
    ),
    mlx=Spelling(
        engine="mlx_vlm/models/qwen2_5_vl/vision.py",
        rows={
            **qwen_vision.MLX_ROWS,
            "vision_tower.merger.ln_q": "final_norm",
            "vision_tower.merger.mlp.0": "project_up",
            "vision_tower.merger.mlp.2": "project",
            "vision_tower.blocks.{layer}.mlp.gate_proj": "gate",
            "vision_tower.blocks.{layer}.mlp.up_proj": "up",
            "vision_tower.blocks.{layer}.mlp.down_proj": "down",
        },
        keys={"vision_config.model_type": written("qwen2_5_vl")},
        assumes={"hidden_act": "silu", "rope_theta": 10000.0},
    ),
    ollama=Spelling(
        engine="convert/convert_qwen25vl.go",
        rows=vision.MMPROJ_ROWS
        | {
            "v.patch_embd_0": shaped("patch", "hidden | color | row | col"),
            "v.patch_embd_1": shaped("next_patch", "hidden | color | row | col"),
            "v.merger.ln_q": "final_norm",
            "v.merger.mlp.0": "project_up",
            "v.merger.mlp.2": "project",
        },
        keys={
            **ollama.QWEN_TOWER_KEYS,
            "v.blk.0.ffn_up.weight": vision.dimensions("intermediate_size"),
            "vision.fullatt_block_indexes": "fullatt_block_indexes",
            "vision.window_size": int_key("window_size"),
        },
    ),
    megatron=megatron.own_module("qwen_vl/modeling_qwen25_vl.py"),
)


def _in_mlx(engine: str) -> Spelling:
    """Return how mlx-vlm has the language model of either."""
    return Spelling(
        engine=engine,
        rows=hf.DECODER,
        prefixes=OUTSIDE,
        keys={"rope_scaling": written(mlx.rope_sections)},
        respell=mlx.flatten_config,
        assumes={**mlx.EVEN_HEADS, **mlx.NO_WINDOW},
    )


WRAPPERS = [
    Multimodal(
        name="qwen2_vl",
        architecture="Qwen2VLForConditionalGeneration",
        releases=("Qwen2-VL",),
        text="qwen2_vl_text",
        prefixes=(),
        released_widths=(1280,),
        towers=(TOWER_2,),
        tokens=qwen_vision.TOKENS,
        mlx={"qwen2_vl_text": _in_mlx("mlx_vlm/models/qwen2_vl/language.py")},
    ),
    Multimodal(
        name="qwen2_5_vl",
        architecture="Qwen2_5_VLForConditionalGeneration",
        releases=("Qwen2.5-VL",),
        text="qwen2_5_vl_text",
        prefixes=(),
        released_widths=(1280,),
        towers=(TOWER_2_5,),
        tokens=qwen_vision.TOKENS,
        mlx={"qwen2_5_vl_text": _in_mlx("mlx_vlm/models/qwen2_5_vl/language.py")},
    ),
]
