"""The vision tower of MiniMax-M3: CLIP's layers with three rotary axes, and two MLPs."""

from dataclasses import replace

from refold.spellings import (
    Config,
    Family,
    Spelling,
    int_key,
    join,
    order,
    parts,
    shaped,
    vision,
    written,
)

_INNER, _WIDTH = "projector_hidden_size", "text_hidden_size"


def _pairs(facts: Config) -> int:
    """Return how many pairs of a head rotate with each of time, height and width."""
    return int(facts["head_dim"] // 6)


_USUAL, *_OTHERS = parts.every(parts.attention(positions=()))
# What is left of a head does not rotate, and is a role of its own.
_ATTENTION = replace(
    _USUAL,
    roles={
        **_USUAL.roles,
        **parts.roles(q="group half axis freq | hidden", q_rest="group rest | hidden"),
        **parts.roles(k="group half axis freq | hidden", k_rest="group rest | hidden"),
    },
    axes={**_USUAL.axes, "axis": 3, "freq": _pairs, "rest": lambda facts: facts["head_dim"] % 6},
)
_Q, _K = join("q q_rest", per="group"), join("k k_rest", per="group")

TOWER = Family(
    name="minimax_m3_vl_vision",
    architecture="MiniMaxM3VLVisionModel",
    tower=parts.Tower(
        (parts.FRAME_PATCHES, parts.norm("first_norm"), parts.LAYER_NORMS),
        (parts.ATTN_NORM, _ATTENTION, *_OTHERS, parts.MLP_NORM, parts.mlp(gated=False)),
        (
            parts.projector("hidden_size", _INNER, _WIDTH),
            parts.projector(
                lambda f: f[_WIDTH] * f["spatial_merge_size"] ** 2, _INNER, _WIDTH, "merge"
            ),
        ),
    ),
    defaults={
        **vision.CLIP_PIXELS,
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 14,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        _INNER: 6144,
    },
    biases={
        "first_norm attn_norm q q_rest k k_rest v o mlp_norm up down": True,
        "project_up project merge_up merge": True,
    },
    section="vision_config",
    hf=Spelling(
        rows={
            "vision_tower.vision_model.embeddings.patch_embedding": shaped(
                join("patch next_patch", per="color", inputs=True),
                "hidden | color | ... | row | col",
            ),
            "vision_tower.vision_model.pre_layrnorm": "first_norm",
            "vision_tower.vision_model.encoder.layers.{layer}.layer_norm1": "attn_norm",
            "vision_tower.vision_model.encoder.layers.{layer}.self_attn.q_proj": _Q,
            "vision_tower.vision_model.encoder.layers.{layer}.self_attn.k_proj": _K,
            "vision_tower.vision_model.encoder.layers.{layer}.self_attn.v_proj": "v",
            "vision_tower.vision_model.encoder.layers.{layer}.self_attn.out_proj": "o",
            "vision_tower.vision_model.encoder.layers.{layer}.layer_norm2": "mlp_norm",
            "vision_tower.vision_model.encoder.layers.{layer}.mlp.fc1": "up",
            "vision_tower.vision_model.encoder.layers.{layer}.mlp.fc2": "down",
            "multi_modal_projector.linear_1": "project_up",
            "multi_modal_projector.linear_2": "project",
            "patch_merge_mlp.linear_1": "merge_up",
            "patch_merge_mlp.linear_2": "merge",
        },
        keys={
            **vision.PIXEL_KEYS,
            _INNER: _INNER,
            "preprocessor.patch_size": vision.repeated("patch_size"),
            "preprocessor.image_processor_type": written("MiniMaxM3VLImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="minimax_m3",
        engine="tools/mtmd/models/minimax-m3.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.patch_embd.weight.1{|}": shaped("next_patch", "hidden | color | row | col"),
            "v.blk.{layer}.attn_q": order(_Q, "axis half"),
            "v.blk.{layer}.attn_k": order(_K, "axis half"),
            "mm.1": "project_up",
            "mm.2": "project",
            "mm.merger.fc1": "merge_up",
            "mm.merger.fc2": "merge",
        },
        keys={
            **vision.MMPROJ_KEYS,
            "vision.image_size": written(2016),
            "vision.spatial_merge_size": int_key("spatial_merge_size", 2),
            "mm.1.weight": vision.dimensions(_INNER),
        },
        assumes={"hidden_act": "gelu"},
    ),
)
