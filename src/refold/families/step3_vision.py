"""The vision tower of Step 3.7: scaled sublayers, and two convolutions that each halve an image."""

from refold.spellings import Facts, Family, Spelling, join, parts, shaped, vision, written


def _halving(role: str, inputs: int) -> parts.Part:
    """Return a convolution from so many times the hidden size to twice that."""
    sizes: dict[str, parts.Size] = {
        "outputs": lambda facts: 2 * inputs * facts["hidden_size"],
        "inputs": lambda facts: inputs * facts["hidden_size"],
        "row": 3,
        "col": 3,
    }
    return parts.Part(parts.roles(parts.Trait.FLOAT32, **{role: "outputs | inputs row col"}), sizes)


def _mlp_size(facts: Facts) -> int:
    return int(facts["hidden_size"] * facts["mlp_ratio"])


TOWER = Family(
    name="step3p5_vision",
    architecture="Step3p7VisionModel",
    tower=parts.Tower(
        (parts.PATCHES, parts.patch_positions(), parts.norm("first_norm"), parts.LAYER_NORMS),
        (
            (parts.ATTN_NORM, parts.attention(positions=())),
            (parts.MLP_NORM, parts.mlp(_mlp_size, gated=False)),
            parts.Part(
                parts.roles(attn_scale="hidden", mlp_scale="hidden"),
                {"hidden": "hidden_size"},
                restated=("mlp_ratio",),
            ),
        ),
        (
            _halving("halve", 1),
            _halving("halve_again", 2),
            parts.linear("project", lambda f: 4 * f["hidden_size"], "text_hidden_size"),
        ),
    ),
    defaults={
        **vision.CLIP_PIXELS,
        "hidden_size": 1536,
        "mlp_ratio": 8960 / 1536,
        "num_hidden_layers": 47,
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 14,
        "hidden_act": "quick_gelu",
        "layer_norm_eps": 1e-05,
        "image_size": 728,
        "rope_theta": 10000.0,
    },
    biases={
        "first_norm attn_norm q k v o mlp_norm up down halve halve_again": True,
        "project": "projector_bias",
    },
    aliases={"width": "hidden_size", "layers": "num_hidden_layers", "heads": "num_attention_heads"},
    section="vision_config",
    hf=Spelling(
        rows={
            "vision_model.conv1": shaped("patch", "hidden | color | row | col"),
            "vision_model.positional_embedding{|}": "positions",
            "vision_model.ln_pre": "first_norm",
            "vision_model.transformer.resblocks.{layer}.ln_1": "attn_norm",
            "vision_model.transformer.resblocks.{layer}.attn.in_proj_{weight|bias}": join("q k v"),
            "vision_model.transformer.resblocks.{layer}.attn.out_proj": "o",
            "vision_model.transformer.resblocks.{layer}.ls_1.gamma{|}": "attn_scale",
            "vision_model.transformer.resblocks.{layer}.ln_2": "mlp_norm",
            "vision_model.transformer.resblocks.{layer}.mlp.c_fc": "up",
            "vision_model.transformer.resblocks.{layer}.mlp.c_proj": "down",
            "vision_model.transformer.resblocks.{layer}.ls_2.gamma{|}": "mlp_scale",
            "vision_model.vit_downsampler1": shaped("halve", "outputs | inputs | row | col"),
            "vision_model.vit_downsampler2": shaped("halve_again", "outputs | inputs | row | col"),
            "vit_large_projector": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            "projector_bias": "projector_bias",
            "preprocessor.size": vision.square("height", "width"),
            "preprocessor.image_processor_type": written("Step3p7ImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="step3vl",
        engine="tools/mtmd/models/step3vl.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.blk.{layer}.attn_qkv": join("q k v"),
            "v.blk.{layer}.ls1": "attn_scale",
            "v.blk.{layer}.ls2": "mlp_scale",
            "mm.0": shaped("halve", "outputs | inputs | row | col"),
            "mm.1": shaped("halve_again", "outputs | inputs | row | col"),
            "mm.model.fc": "project",
        },
        keys={
            **vision.MMPROJ_KEYS,
            "vision.feed_forward_length": written(_mlp_size),
            "v.blk.0.ffn_up.weight": vision.measured(
                "mlp_ratio",
                lambda shape, facts: parts.rotary_fraction(shape[0], facts["hidden_size"]),
            ),
            "vision.projector.scale_factor": written(4),
            "vision.preproc_image_size": written(3024),
        },
    ),
)
