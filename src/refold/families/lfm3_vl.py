"""LFM3-VL: a tower in which gated convolutions alternate with attention, and an MLP on squares."""

from refold.spellings import (
    ABSENT,
    INSIDE,
    Config,
    ConfigKey,
    Facts,
    Family,
    Multimodal,
    Spelling,
    coded,
    float_key,
    int_key,
    join,
    parts,
    qwen_vision,
    shaped,
    vision,
    written,
)

_CONV = "conv"
_MERGED = parts.merged("spatial_merge_size")
_CONVOLUTION = (
    parts.linear("conv_in", "hidden_size", lambda facts: 3 * facts["hidden_size"]),
    parts.Part(
        parts.roles(parts.Trait.FLOAT32, conv="hidden | row col"),
        {"hidden": "hidden_size", "row": "conv_kernel_size", "col": "conv_kernel_size"},
    ),
    parts.linear("conv_out", "hidden_size", "hidden_size"),
)
_ALGORITHMS = {"bilinear": 2, "bicubic": 3}  # with Pillow's numbers


def _layer_types(facts: Config) -> Config:
    layers = range(facts["num_hidden_layers"])
    usual = [_CONV if layer < 2 or layer % 2 else parts.FULL for layer in layers]
    return {"kinds": facts["kinds"] or usual}


def _stored_kinds(names: list[str], facts: Facts) -> Config:
    has_conv = (
        f"v.blk.{n}.conv2d_in_proj.weight" in names for n in range(facts["num_hidden_layers"])
    )
    return {"kinds": [_CONV if each else parts.FULL for each in has_conv]}


TOWER = Family(
    name="lfm3_vl_vision",
    architecture="Lfm3VlVisionModel",
    tower=parts.Tower(
        (parts.FRAME_PATCHES, parts.norm("first_norm"), parts.RMS_NORMS),
        (
            parts.ATTN_NORM,
            parts.When(
                parts.of_kind(_CONV, "kinds"),
                _CONVOLUTION,
                parts.attention(qk_norm="shared", positions=()),
            ),
            parts.MLP_NORM,
            parts.mlp(),
        ),
        (parts.FINAL_NORM, parts.projector(_MERGED, "projector_hidden_size", "text_hidden_size")),
    ),
    defaults={
        **vision.CLIP_PIXELS,
        "hidden_size": 1024,
        "intermediate_size": 2560,
        "num_hidden_layers": 14,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_channels": 3,
        "patch_size": 16,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-05,
        "rope_theta": 1000000.0,
        "kinds": None,
        "conv_kernel_size": 3,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "projector_hidden_size": 4096,
        "projector_hidden_act": "gelu",
        "projector_bias": True,
        "min_pixels": 3136,
        "max_pixels": 1003520,
        "resample": 3,
    },
    biases={"final_norm": True, "project_up project": "projector_bias"},
    renamed={"in_channels": "num_channels", "norm_eps": "rms_norm_eps", "layer_types": "kinds"},
    derive=_layer_types,
    section="vision_config",
    hf=Spelling(
        rows={
            "model.vision_tower.patchifier": join("patch next_patch", per="color", inputs=True),
            "model.vision_tower.embedding_norm": "first_norm",
            "model.vision_tower.layers.{layer}.operator_norm": "attn_norm",
            "model.vision_tower.layers.{layer}.conv.in_proj": "conv_in",
            "model.vision_tower.layers.{layer}.conv.spatial_conv": shaped(
                "conv", "hidden | 1 | row | col"
            ),
            "model.vision_tower.layers.{layer}.conv.out_proj": "conv_out",
            "model.vision_tower.layers.{layer}.self_attn.q_proj": "q",
            "model.vision_tower.layers.{layer}.self_attn.k_proj": "k",
            "model.vision_tower.layers.{layer}.self_attn.v_proj": "v",
            "model.vision_tower.layers.{layer}.self_attn.q_layernorm": "q_norm",
            "model.vision_tower.layers.{layer}.self_attn.k_layernorm": "k_norm",
            "model.vision_tower.layers.{layer}.self_attn.out_proj": "o",
            "model.vision_tower.layers.{layer}.ffn_norm": "mlp_norm",
            "model.vision_tower.layers.{layer}.feed_forward.w1": "gate",
            "model.vision_tower.layers.{layer}.feed_forward.w3": "up",
            "model.vision_tower.layers.{layer}.feed_forward.w2": "down",
            "model.multi_modal_projector.layer_norm": "final_norm",
            "model.multi_modal_projector.linear_1": "project_up",
            "model.multi_modal_projector.linear_2": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            **vision.AREA_KEYS,
            "projector_hidden_size": "projector_hidden_size",
            "projector_hidden_act": "projector_hidden_act",
            "projector_bias": "projector_bias",
            "preprocessor.resample": "resample",
            "preprocessor.patch_size": vision.repeated("patch_size"),
            "preprocessor.image_processor_type": written("Qwen2VLImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="lfm3vl",
        engine="tools/mtmd/models/lfm3vl.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.patch_embd.weight.1{|}": shaped("next_patch", "hidden | color | row | col"),
            "v.embedding_norm": "first_norm",
            "v.blk.{layer}.conv2d_in_proj": "conv_in",
            "v.blk.{layer}.conv2d_spatial": shaped("conv", "hidden | 1 | row | col"),
            "v.blk.{layer}.conv2d_out_proj": "conv_out",
            "mm.input_norm": "final_norm",
            "mm.0": "project_up",
            "mm.2": "project",
        },
        keys={
            **vision.MMPROJ_KEYS,
            **vision.MMPROJ_AREA_KEYS,
            "vision.image_size": written(512),
            "vision.attention.head_count_kv": int_key("num_key_value_heads", required=True),
            "vision.attention.layer_norm_epsilon": float_key("rms_norm_eps"),
            "vision.spatial_merge_size": written(2),
            "vision.image_resize_algo": coded("resample", _ALGORITHMS),
            "mm.0.weight": vision.dimensions("projector_hidden_size"),
            vision.NAMES: ConfigKey(encode=lambda _: ABSENT, decode=_stored_kinds),
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="lfm3_vl",
        architecture="Lfm3VlForConditionalGeneration",
        releases=("LFM3-VL",),
        text="lfm3",
        any_text=True,
        prefixes=INSIDE,
        towers=(TOWER,),
        loaded_as=(("vision_tower.patch_embed", "vision_tower.patchifier"),),
        tokens=qwen_vision.TOKENS,
    ),
]
