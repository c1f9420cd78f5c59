"""Kimi K2.5's vision tower. Its rotary pairs alternate between columns and rows."""

from refold.families.deepseek_v3 import DEEPSEEK_V3
from refold.spellings import (
    OUTSIDE,
    Config,
    Family,
    Multimodal,
    Spelling,
    join,
    megatron,
    mlx,
    order,
    parts,
    qwen_vision,
    shaped,
    stored,
    vision,
    written,
)

_POSITIONS = parts.Part(
    parts.roles(parts.Trait.LOOKUP | parts.Trait.FLOAT32, positions="row col | hidden"),
    {"row": "pos_emb_height", "col": "pos_emb_width", "hidden": "hidden_size"},
)


def _merged_width(facts: dict[str, int]) -> int:
    return 4 * facts["hidden_size"]


def _name_image_token(config: Config, _: Config) -> Config:
    """Add the release's key for the token that stands for an image, which mlx-vlm reads."""
    return {"media_placeholder_token_id": config.get("image_token_id", 163605)} | config


TOWER = Family(
    name="kimi_k25_vision",
    architecture="Kimi_K25VisionModel",
    tower=parts.Tower(
        (parts.PATCHES, _POSITIONS),
        (
            parts.ATTN_NORM,
            parts.attention_with_axes(
                "freq direction half",
                {"freq": lambda facts: facts["head_dim"] // 4, "direction": 2},
            ),
            parts.MLP_NORM,
            parts.mlp(gated=False),
        ),
        (
            parts.FINAL_NORM,
            parts.norm("merge_norm"),
            parts.projector(_merged_width, _merged_width, "text_hidden_size"),
        ),
    ),
    defaults={
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 14,
        "hidden_act": "gelu_pytorch_tanh",
        "merge_kernel_size": [2, 2],
        "rope_theta": 10000.0,
        "pos_emb_height": 64,
        "pos_emb_width": 64,
        "projection_layer_norm_eps": 1e-05,
    },
    biases={
        "patch attn_norm q k v o mlp_norm up down final_norm merge_norm": True,
        "project_up project": True,
    },
    section="vision_config",
    hf=Spelling(
        rows={
            "vision_tower.patch_embed.proj": shaped("patch", "hidden | color | row | col"),
            "vision_tower.patch_embed.pos_emb": shaped("positions", "row | col | hidden"),
            "vision_tower.encoder.blocks.{layer}.norm0": "attn_norm",
            "vision_tower.encoder.blocks.{layer}.wqkv": join("q k v"),
            "vision_tower.encoder.blocks.{layer}.wo": "o",
            "vision_tower.encoder.blocks.{layer}.norm1": "mlp_norm",
            "vision_tower.encoder.blocks.{layer}.mlp.fc0": "up",
            "vision_tower.encoder.blocks.{layer}.mlp.fc1": "down",
            "vision_tower.encoder.final_layernorm": "final_norm",
            "mm_projector.pre_norm": "merge_norm",
            "mm_projector.proj.0": "project_up",
            "mm_projector.proj.2": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            "projection_layer_norm_eps": "projection_layer_norm_eps",
            "projection_hidden_size": vision.repeated("hidden_size"),
            "preprocessor.image_processor_type": written("Kimi_K25ImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="kimik25",
        engine="tools/mtmd/models/kimik25.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.position_embd": shaped("positions", "row | col | hidden"),
            "v.blk.{layer}.attn_qkv": order(join("q k v"), "direction freq"),
            "mm.input_norm": "merge_norm",
            "mm.1": "project_up",
            "mm.2": "project",
        },
        keys={
            **qwen_vision.MMPROJ_KEYS,
            "vision.image_size": written(
                lambda facts: facts["pos_emb_height"] * facts["patch_size"]
            ),
            "vision.attention.layer_norm_epsilon": written(1e-05),
            "vision.projector.scale_factor": written(2),
            "v.position_embd.weight": vision.dimensions("pos_emb_height", "pos_emb_width"),
        },
    ),
    mlx=Spelling(
        engine="mlx_vlm/models/kimi_k25/vision.py",
        rows={
            "vision_tower.patch_embed.proj": stored("patch", "hidden | row | col | color"),
            "vision_tower.patch_embed.pos_emb": shaped("positions", "row | col | hidden"),
            "vision_tower.blocks.{layer}.norm0": "attn_norm",
            "vision_tower.blocks.{layer}.attn.wqkv": join("q k v"),
            "vision_tower.blocks.{layer}.attn.wo": "o",
            "vision_tower.blocks.{layer}.norm1": "mlp_norm",
            "vision_tower.blocks.{layer}.mlp.fc0": "up",
            "vision_tower.blocks.{layer}.mlp.fc1": "down",
            "vision_tower.final_layernorm": "final_norm",
            "mm_projector.pre_norm": "merge_norm",
            "mm_projector.proj.0": "project_up",
            "mm_projector.proj.2": "project",
        },
        keys={
            "vision_config.model_type": written("moonvit"),
            "vision_config.depth": "num_hidden_layers",
            "vision_config.embed_dim": "hidden_size",
            "vision_config.num_heads": "num_attention_heads",
            "vision_config.init_pos_emb_height": "pos_emb_height",
            "vision_config.init_pos_emb_width": "pos_emb_width",
        },
        assumes={"hidden_act": "gelu", "rope_theta": 10000.0, "projection_layer_norm_eps": 1e-5},
    ),
    megatron=megatron.own_module("kimi_vl/modeling_kimi_k25_vl.py"),
)

WRAPPERS = [
    Multimodal(
        name="kimi_k25",
        architecture="Kimi_K25ForConditionalGeneration",
        releases=("Kimi K2.5",),
        text="deepseek_v3",
        any_text=True,
        prefixes=OUTSIDE,
        towers=(TOWER,),
        tokens={"image_token_id": "<|media_pad|>"},
        also_saved=(("model.layers.", "language_model.model.blocks."),),
        loaded_as=(
            ("model.mm_projector.in_proj.", "mm_projector.proj.0."),
            ("model.mm_projector.out_proj.", "mm_projector.proj.2."),
        ),
        mlx={
            DEEPSEEK_V3.name: mlx.in_vlm(
                DEEPSEEK_V3, "mlx_vlm/models/kimi_k25/language.py", respell=_name_image_token
            )
        },
    ),
]
