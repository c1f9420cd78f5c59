"""HunyuanOCR: Hunyuan with rotary sections, and a tower whose merger adds marks to an image's rows."""

from refold.families.hunyuan_dense import HUNYUAN_DENSE, stretch_rope_base
from refold.spellings import (
    ABSENT,
    Alone,
    Config,
    ConfigKey,
    Family,
    Multimodal,
    Spelling,
    gguf,
    int_key,
    join,
    parts,
    rope_type,
    shaped,
    vision,
    written,
    wrong_if,
)


def _sections(facts: Config) -> Config:
    """Return the base that `alpha` stretches, and the sections under either of their names."""
    scaling = facts["rope_scaling"] or {}
    sections = scaling.get("mrope_section") or scaling.get("xdrope_section")
    kind = {"rope_type": "dynamic"} if rope_type(scaling) == "xdrope" else {}
    stretched = {"rope_scaling": scaling} | stretch_rope_base(
        facts | {"rope_scaling": scaling | kind}
    )
    rest = stretched["rope_scaling"] or {"rope_type": "default"}
    return stretched | {"rope_scaling": rest | ({"mrope_section": sections} if sections else {})}


def _last_angle(facts: Config) -> float:
    """Return how far the fastest pair of the fourth section turns within the context."""
    sections = facts["rope_scaling"].get("mrope_section") or ()
    if not any(sections[3:]):
        return 0.0
    rate = facts["rope_theta"] ** (-sum(sections[:3]) / sum(sections))
    return float(rate * facts["max_position_embeddings"])


TEXT = Family(
    name="hunyuan_vl_text",
    architecture="HunYuanVLTextModel",
    releases=("HunyuanOCR",),
    tower=HUNYUAN_DENSE.tower,
    defaults={**HUNYUAN_DENSE.defaults, "tie_word_embeddings": True},
    biases=HUNYUAN_DENSE.biases,
    aliases={"attention_head_dim": "head_dim"},
    derive=_sections,
    alone=Alone(HUNYUAN_DENSE),
    hf=Spelling(engine="models/hunyuan_vl", rows=HUNYUAN_DENSE.spelling("hf").rows),
    gguf=Spelling(
        name="hunyuan_vl",
        engine="src/models/hunyuan-vl.cpp",
        rows=gguf.DECODER,
        keys={
            "rope.scaling.alpha": ConfigKey(
                "rope_theta",
                float,
                encode=lambda _: ABSENT,  # refold writes the stretched base
                decode=lambda alpha, facts: {
                    "rope_theta": _sections(
                        {**facts, "rope_scaling": {"rope_type": "dynamic", "alpha": alpha or 1}}
                    )["rope_theta"]
                },
            ),
            "rope.dimension_sections": ConfigKey(
                "rope_scaling.mrope_section",
                list,
                encode=lambda facts: facts["rope_scaling"].get("mrope_section", ABSENT),
            ),
        },
        assumes={
            "mrope_section": wrong_if(
                lambda facts: _last_angle(facts) > 0.25,
                "does not rotate the fourth section of a text's heads, which here turns too fast",
            )
        },
    ),
)


def _times(factor: int) -> parts.Size:
    return lambda facts: factor * facts["hidden_size"]


_MARKS = parts.Part(
    parts.roles(row_end="channel", image_begin="width", image_end="width")
    | parts.roles(parts.Trait.OPTIONAL, image_separator="width"),
    {"channel": _times(4), "width": "text_hidden_size"},
)
_MERGER = parts.Part(
    parts.roles(parts.Trait.FLOAT32, merge="merged | hidden row col", mix="channel | merged"),
    {
        "hidden": "hidden_size",
        "merged": _times(2),
        "channel": _times(4),
        "row": "spatial_merge_size",
        "col": "spatial_merge_size",
    },
)
# The first row of its positions is a class token's, which it does not have.
_POSITIONS = parts.Part(
    parts.roles(parts.Trait.OPTIONAL | parts.Trait.FLOAT32, spare_position="one | hidden"),
    {"one": 1, "hidden": "hidden_size"},
)

TOWER = Family(
    name="hunyuan_vl_vision",
    architecture="HunYuanVLVisionTransformer",
    tower=parts.Tower(
        (parts.PATCHES, _POSITIONS, parts.patch_positions(), parts.LAYER_NORMS),
        vision.PLAIN_LAYER,
        (
            parts.FINAL_NORM,
            _MERGER,
            _MARKS,
            parts.linear("project", _times(4), "text_hidden_size"),
            parts.norm_over("project_norm", "text_hidden_size"),
        ),
    ),
    defaults={
        **vision.CLIP_PIXELS,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 16,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-05,
        "image_size": 2048,
        "spatial_merge_size": 2,
        "interpolate_mode": "bilinear",
        "min_pixels": 262144,
        "max_pixels": 4194304,
    },
    biases={"patch attn_norm q k v o mlp_norm up down merge mix project": True},
    renamed={"rms_norm_eps": "layer_norm_eps", "max_image_size": "image_size"},
    section="vision_config",
    hf=Spelling(
        rows={
            "vit.embeddings.patch_embedding": shaped("patch", "hidden | color | row | col"),
            "vit.embeddings.position_embedding": join("spare_position positions"),
            "vit.layers.{layer}.input_layernorm": "attn_norm",
            "vit.layers.{layer}.self_attn.q_proj": "q",
            "vit.layers.{layer}.self_attn.k_proj": "k",
            "vit.layers.{layer}.self_attn.v_proj": "v",
            "vit.layers.{layer}.self_attn.o_proj": "o",
            "vit.layers.{layer}.post_attention_layernorm": "mlp_norm",
            "vit.layers.{layer}.mlp.dense_h_to_4h": "up",
            "vit.layers.{layer}.mlp.dense_4h_to_h": "down",
            "vit.perceive.before_rms": "final_norm",
            "vit.perceive.proj.0": shaped("merge", "merged | hidden | row | col"),
            "vit.perceive.proj.2": shaped("mix", "channel | merged | 1 | 1"),
            "vit.perceive.image_newline{|}": "row_end",
            "vit.perceive.mlp": "project",
            "vit.perceive.image_begin{|}": "image_begin",
            "vit.perceive.image_end{|}": "image_end",
            "vit.perceive.image_sep{|}": "image_separator",
            "vit.perceive.after_rms": "project_norm",
        },
        keys={
            **vision.PIXEL_KEYS,
            **vision.AREA_KEYS,
            "preprocessor.patch_size": vision.repeated("patch_size"),
            "preprocessor.merge_size": vision.repeated("spatial_merge_size"),
            "preprocessor.image_processor_type": written("HunYuanVLImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="hunyuanvl",
        engine="tools/mtmd/models/hunyuanvl.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.unused_position": "spare_position",
            "v.image_newline{|}": "row_end",
            "v.view_seperator{|}": "image_separator",
            "mm.pre_norm": "final_norm",
            "mm.0": shaped("merge", "merged | hidden | row | col"),
            "mm.2": shaped("mix", "channel | merged | 1 | 1"),
            "mm.model.fc": "project",
            "mm.image_begin{|}": "image_begin",
            "mm.image_end{|}": "image_end",
            "mm.post_norm": "project_norm",
        },
        keys={
            **vision.MMPROJ_KEYS,
            **vision.MMPROJ_AREA_KEYS,
            "vision.spatial_merge_size": int_key("spatial_merge_size", 2),
        },
        assumes={"hidden_act": "gelu"},
    ),
)

FAMILIES = [TEXT]
WRAPPERS = [
    Multimodal(
        name="hunyuan_vl",
        architecture="HunYuanVLForConditionalGeneration",
        releases=("HunyuanOCR",),
        text="hunyuan_vl_text",
        prefixes=(),
        towers=(TOWER,),
        loaded_as=(
            ("model.vision_tower.", "vit."),
            ("patch_merger.", "perceive."),
            ("mlp.fc1", "mlp.dense_h_to_4h"),
            ("mlp.fc2", "mlp.dense_4h_to_h"),
        ),
        tokens={
            f"{name}_id": f"<\uff5chy_place\u2581holder\u2581no\u2581{number}\uff5c>"
            for name, number in (
                ("im_start", 100),
                ("im_end", 101),
                ("image_token", 102),
                ("im_newline", 103),
            )
        },
    ),
]
