"""Gemma 4 Unified: Gemma 4's language model, which takes patches and sound without an encoder."""

from dataclasses import replace

from refold.families.gemma4 import GEMMA4
from refold.spellings import (
    INSIDE,
    Facts,
    Family,
    Multimodal,
    Spelling,
    computed,
    float_key,
    int_key,
    order,
    parts,
    shaped,
    stored,
    vision,
    written,
)

TEXT = replace(
    GEMMA4,
    name="gemma4_unified_text",
    architecture="Gemma4UnifiedForCausalLM",
    releases=("Gemma 4 Unified",),
    defaults={
        **GEMMA4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
    },
    gguf=replace(GEMMA4.spelling("gguf"), borrowed=True),
    mlx=(),
    megatron=(),
)


def _side(facts: Facts) -> int:
    return int(facts["patch_size"] * facts["pooling_kernel_size"])


_PATCH: dict[str, parts.Size] = {"hidden": "mm_embed_dim", "color": 3, "row": _side, "col": _side}
_STAND_INS = {"feed_forward_length": 0, "block_count": 0, "attention.head_count": 0}

VISION = Family(
    name="gemma4_unified_vision",
    architecture="Gemma4UnifiedVisionEmbedder",
    tower=parts.Tower(
        (
            parts.Part(parts.roles(parts.Trait.NORM, pixel_norm="color row col"), _PATCH),
            parts.Part(parts.roles(patch="hidden | color row col"), _PATCH),
            parts.norm_over("patch_norm", "mm_embed_dim"),
            parts.Part(
                parts.roles(
                    parts.Trait.LOOKUP | parts.Trait.FLOAT32, positions="axis position | hidden"
                ),
                {"axis": 2, "position": "mm_posemb_size", "hidden": "mm_embed_dim"},
            ),
            parts.norm_over("first_norm", "mm_embed_dim"),
        ),
        (),
        (parts.RMS_NORMS, parts.linear("project", "mm_embed_dim", "text_hidden_size")),
    ),
    defaults={
        "num_hidden_layers": 1,  # which is empty
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "mm_embed_dim": 3840,
        "mm_posemb_size": 1120,
        "rms_norm_eps": 1e-06,
    },
    biases={"pixel_norm patch patch_norm first_norm": True},
    section="vision_config",
    hf=Spelling(
        rows={
            "model.vision_embedder.patch_ln1": order("pixel_norm", "row col color"),
            "model.vision_embedder.patch_dense": order("patch", "row col color"),
            "model.vision_embedder.patch_ln2": "patch_norm",
            "model.vision_embedder.pos_embedding{|}": stored(
                "positions", "position | axis | hidden"
            ),
            "model.vision_embedder.pos_norm": "first_norm",
            "model.embed_vision.embedding_projection": "project",
        },
        keys={
            "vision_config.output_proj_dims": vision.repeated("mm_embed_dim"),
            "preprocessor.patch_size": vision.repeated("patch_size"),
            "preprocessor.pooling_kernel_size": vision.repeated("pooling_kernel_size"),
            "preprocessor.image_processor_type": written("Gemma4UnifiedImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="gemma4uv",
        engine="tools/mtmd/models/gemma4uv.cpp",
        rows={
            "v.patch_norm.1": "pixel_norm",
            "v.patch_embd": "patch",
            "v.patch_norm.2": "patch_norm",
            "v.position_embd": shaped("positions", "axis | position | hidden"),
            "v.patch_norm.3": "first_norm",
            "mm.input_projection": "project",
        },
        keys={
            "has_vision_encoder": computed(True, bool),
            **{f"vision.{key}": written(value) for key, value in _STAND_INS.items()},
            "vision.projection_dim": vision.repeated("text_hidden_size"),
            "vision.image_size": written(224),
            "vision.image_mean": written([0.0] * 3),
            "vision.image_std": written([1.0] * 3),
            "vision.patch_size": int_key("patch_size", required=True),
            "vision.projector.scale_factor": int_key("pooling_kernel_size", 3),
            "vision.embedding_length": int_key("mm_embed_dim", required=True),
            "vision.attention.layer_norm_epsilon": float_key("rms_norm_eps"),
            "v.position_embd.weight": vision.measured("mm_posemb_size", lambda shape, _: shape[1]),
        },
    ),
)

AUDIO = Family(
    name="gemma4_unified_audio",
    architecture="Gemma4UnifiedMultimodalEmbedder",
    tower=parts.Tower(
        (), (), (parts.RMS_NORMS, parts.linear("project", "audio_embed_dim", "text_hidden_size"))
    ),
    defaults={"num_hidden_layers": 1, "audio_embed_dim": 640, "rms_norm_eps": 1e-06},
    section="audio_config",
    hf=Spelling(rows={"model.embed_audio.embedding_projection": "project"}),
    gguf=Spelling(
        name="gemma4ua",
        engine="tools/mtmd/models/gemma4ua.cpp",
        rows={"mm.a.input_projection": "project"},
        # It fixes the samples of a token and the norm's epsilon at their defaults.
        keys={
            "has_audio_encoder": computed(True, bool),
            **{f"audio.{key}": written(value) for key, value in _STAND_INS.items()},
            "audio.projection_dim": vision.repeated("text_hidden_size"),
            "audio.embedding_length": vision.repeated("audio_embed_dim"),
            "audio.num_mel_bins": vision.repeated("audio_embed_dim"),
            "audio.attention.layer_norm_epsilon": written(1e-6),
        },
    ),
)

FAMILIES = [TEXT]
WRAPPERS = [
    Multimodal(
        name="gemma4_unified",
        architecture="Gemma4UnifiedForConditionalGeneration",
        releases=("Gemma 4 Unified",),
        text="gemma4_unified_text",
        prefixes=INSIDE,
        towers=(VISION, AUDIO),
        loaded_as=(("embed_vision.patch_", "vision_embedder.patch_"), ("multimodal_embedder.", "")),
        tokens={
            "boi_token_id": "<|image>",
            "eoi_token_id": "<image|>",
            "image_token_id": "<|image|>",
            "video_token_id": "<|video|>",
            "boa_token_id": "<|audio>",
            "eoa_token_index": "<audio|>",
            "audio_token_id": "<|audio|>",
        },
    ),
]
