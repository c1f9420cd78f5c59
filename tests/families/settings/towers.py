"""Multimodal models. WRAPPED gives each wrapper, with each of its towers, a tiny model."""

import json
import random
import re

from tests.families.wrapped import Setup, features
from tests.support import models
from tests.support.models import torch


def _sections(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 3000.0, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


_PIXELS = {"image_mean": [0.3, 0.4, 0.6], "image_std": [0.2, 0.35, 0.25]}
_VIT = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "patch_size": 7}
_VIT |= {"num_attention_heads": 3, "image_size": 42, "layer_norm_eps": 1e-3}
_SIGLIP = _VIT | {"vision_use_head": False, "model_type": "siglip_vision_model"}
_SQUARE = {"size": {"height": 42, "width": 42}, **_PIXELS}

_QWEN = {"depth": 4, "num_heads": 3, "patch_size": 7}
_QWEN_2_5 = _QWEN | {"hidden_size": 48, "intermediate_size": 80, "out_hidden_size": 256}
_QWEN_3 = _QWEN_2_5 | {"num_position_embeddings": 36}
_QWEN_PROCESSOR = ("Qwen2VLImageProcessorPil", {"patch_size": 7, "min_pixels": 100, **_PIXELS})
_QWEN_PROCESSOR[1]["max_pixels"] = 10**6
_TAPPED = {"vision_config": _QWEN_3 | {"deepstack_visual_indexes": [1, 3]}}
_INTERLEAVED = _sections(10, 7, 7, mrope_interleaved=True)

_PIXTRAL = {k: v for k, v in _VIT.items() if k != "layer_norm_eps"}
_PIXTRAL |= {"model_type": "pixtral", "hidden_act": "silu", "image_size": 140, "head_dim": 16}
_PIXTRAL_PROCESSOR = (
    "PixtralImageProcessorPil",
    {"patch_size": 7, "size": {"longest_edge": 140}, **_PIXELS},
)


def _with_breaks(columns):
    """llama.cpp gives the token that ends each row of an image among the image's own."""

    def embed(model, inputs):
        rows = features(model, inputs).split(columns)
        ending = model.get_input_embeddings().weight[model.config.image_token_index + 1][None]
        return torch.cat([part for row in rows for part in (row, ending)][:-1])

    return embed


def _class_token_last(model):
    def moved(embeddings, _, output):
        positions = embeddings.position_embedding.weight
        return (output - positions).roll(-1, 1) + positions

    model.model.vision_tower.embeddings.register_forward_hook(moved)


def _with_released_names(folder):
    old, new = "vision_tower.", "vision_tower.vision_model."
    tensors = {name.replace(old, new): tensor for name, tensor in models.tensors(folder).items()}
    models.save(folder, tensors)


def _with_class(name):
    def rename(folder):
        config = models.config_of(folder) | {"architectures": [name]}
        (folder / "config.json").write_text(json.dumps(config))

    return rename


def _as_paddle_released(folder):
    _with_class("PaddleOCRVisionModel")(folder)
    path = folder / "preprocessor_config.json"
    areas = {key: _QWEN_PROCESSOR[1][key] for key in ("min_pixels", "max_pixels")}
    path.write_text(json.dumps(json.loads(path.read_text()) | areas))


def _idefics(kind, processor):
    tiles = {"size": {"longest_edge": 42}, "max_image_size": {"longest_edge": 42}}
    config = {"vision_config": _VIT, "scale_factor": 3, "pad_token_id": 0}
    return Setup(kind, "llama", config, (processor, tiles | _PIXELS), (42, 42))


def _with_bounds(model):
    """Clamps that bite. llama.cpp clamps in place, so linears with one input share its bounds."""
    for name, bound in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            owner = re.sub(r"([qkv]|gate|up)_proj\.input", "", name)
            size = (1.5 if "input" in name else 0.5) * random.Random(owner).uniform(1, 2)
            bound.fill_(size if name.endswith("max") else -size)
    return model


def _norm_last(model):
    """Build 9222 normalises after the projection. Later builds do so before, as transformers."""
    embedder = model.model.embed_vision
    norm, project = embedder.embedding_pre_projection_norm, embedder.embedding_projection
    embedder.forward = lambda inputs_embeds: norm(project(inputs_embeds))


def _gemma4_sound(model, inputs):
    output = model.model.get_audio_features(inputs["input_features"], inputs["input_features_mask"])
    return output.pooler_output[output.attention_mask]


def _with_image_settings(folder):
    settings = {"image_processor": {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}}
    (folder / "processor_config.json").write_text(json.dumps(settings))


# Experts are judged with the language model. Here a near tie would depend on the towers' sizes.
_GEMMA4_TEXT = {"pad_token_id": 0, "enable_moe_block": False}
_GEMMA4_EYES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "patch_size": 4}
_GEMMA4_EYES |= {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 16}
_GEMMA4_EYES |= {"position_embedding_size": 200}
_GEMMA4_EARS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_GEMMA4_EARS |= {"subsampling_conv_channels": [128, 6], "output_proj_dims": 40}


def _gemma4(**changes):
    return Setup(
        "gemma4",
        "gemma4_text",
        {"vision_config": _GEMMA4_EYES | changes},
        ("Gemma4ImageProcessorPil", {"patch_size": 4}),
        (168, 240),
        as_run=_norm_last,
        prepare=_with_bounds,
        text_changes=_GEMMA4_TEXT,
    )


def _whisper(model, inputs):
    output = model.model.audio_tower(inputs["input_features"], **_all_heard(model, inputs))
    width = next(model.model.multi_modal_projector.children()).in_features
    return model.model.multi_modal_projector(output.last_hidden_state.reshape(-1, width))


def _all_heard(model, inputs):
    mask = torch.ones_like(inputs["input_features"][:, 0])
    return {"input_features_mask": mask} if model.config.model_type == "audioflamingo3" else {}


def _pooled(model):
    def pairs(_, inputs):
        return inputs[0].unflatten(1, (-1, 2)).mean(2)[:, :748]

    model.model.audio_tower.layer_norm.register_forward_pre_hook(pairs)


def _listener(kind, text, config, **more):
    processor, samples = ("WhisperFeatureExtractor", {"feature_size": 80}), (480_000,)
    config = {"audio_config": config | {"num_mel_bins": 80}}
    return Setup(kind, text, config, processor, samples, _whisper, **more)


# A sixteenth of Voxtral's width. llama.cpp's padding of frames fails at most others.
_EARS = {"hidden_size": 80, "intermediate_size": 320, "num_hidden_layers": 3}
_EARS |= {"num_attention_heads": 5}
_QWEN_EARS = {"d_model": 48, "encoder_ffn_dim": 80, "encoder_layers": 3}
_QWEN_EARS |= {"encoder_attention_heads": 3}

# These processors need torchvision, so SigLIP's normalises the image and a function lays it out.
_STAND_IN = {"processor": ("SiglipImageProcessorPil", _PIXELS), "options": {"do_resize": False}}


def _llama4(model, inputs):
    states = model.vision_model(inputs["pixel_values"]).last_hidden_state
    return model.multi_modal_projector(states[0])


def _by_columns(model):
    """llama.cpp gives the tokens of a tile column by column."""

    def turned(_, inputs):
        return inputs[0].unflatten(0, (3, 3)).transpose(0, 1).flatten(0, 1)

    model.multi_modal_projector.register_forward_pre_hook(turned)


def _lfm2(model, inputs):
    grid = inputs["pixel_values"].unfold(2, 16, 16).unfold(3, 16, 16).permute(0, 2, 3, 4, 5, 1)
    patches, shapes = grid.flatten(3).flatten(1, 2), torch.tensor([grid.shape[1:3]])
    mask = torch.ones(patches.shape[:2], dtype=torch.int32)
    return features(
        model, {"pixel_values": patches, "spatial_shapes": shapes, "pixel_attention_mask": mask}
    )


_LLAMA4_EYES = {k: v for k, v in _VIT.items() if k != "layer_norm_eps"} | {"intermediate_size": 192}
_LLAMA4_EYES |= {"projector_input_dim": 72, "projector_output_dim": 72, "vision_output_dim": 72}
_SIGLIP_2 = {k: v for k, v in _SIGLIP.items() if k not in ("image_size", "model_type")}


def _kimi(model, inputs):
    grid = inputs["pixel_values"][0].unfold(1, 7, 7).unfold(2, 7, 7).permute(1, 2, 0, 3, 4)
    sizes = torch.tensor([[1, *grid.shape[:2]]])
    return features(model, {"pixel_values": grid.flatten(0, 1), "image_grid_thw": sizes})


def _normalised_patches(model):
    """Build 9222 normalises each patch, even in a tower that has no such norm."""

    def normalised(_, inputs, output):
        return torch.nn.functional.rms_norm(output, output.shape[-1:], eps=1e-5)

    model.model.visual.patch_embed.register_forward_hook(normalised)


def _glm(kind, text, **more):
    config = {"vision_config": _QWEN_2_5 | {"image_size": 42}}
    processor = ("Glm4vImageProcessorPil", {"patch_size": 7, "size": _ANY_AREA, **_PIXELS})
    return Setup(kind, f"{kind}_text", config, processor, (42, 42), text_changes=text, **more)


_ANY_AREA = {"shortest_edge": 100, "longest_edge": 10**6}
_KIMI_EYES = {k: v for k, v in _VIT.items() if k not in ("image_size", "layer_norm_eps")}

WRAPPED = {
    "glm4v": _glm("glm4v", _sections(2, 3, 3, partial_rotary_factor=0.5)),
    "glm4v_moe": _glm("glm4v_moe", _sections(2, 3, 3, partial_rotary_factor=0.5)),
    "glm_ocr": _glm("glm_ocr", _sections(6, 9, 9) | {"head_dim": 48}, as_run=_normalised_patches),
    "paddleocr_vl": Setup(
        "paddleocr_vl",
        "paddleocr_vl_text",
        {"vision_config": _VIT | {"layer_norm_eps": 1e-6}},
        ("PaddleOCRVLImageProcessorPil", _QWEN_PROCESSOR[1]),
        (42, 42),
        text_changes=_sections(6, 9, 9),
        converter=_as_paddle_released,
    ),
    "kimi_k25": Setup(
        "kimi_k25",
        "deepseek_v3",
        {"vision_config": _KIMI_EYES | {"pos_emb_height": 6, "pos_emb_width": 6}}
        | {"projection_hidden_size": 48},
        size=(42, 42),
        embed=_kimi,
        targets=r".*(mm_projector\.(in|out)_proj|self_attn\.o_proj)",
        converter=None,  # it needs the names and keys of the release's own code
        **_STAND_IN,
    ),
    "gemma4": _gemma4(standardize=True),
    "gemma4-clamped": _gemma4(use_clipped_linears=True),
    "gemma4-audio": Setup(
        "gemma4",
        "gemma4_text",
        {"vision_config": _GEMMA4_EYES, "audio_config": _GEMMA4_EARS},
        ("Gemma4AudioFeatureExtractor", {}),
        (32_000,),
        _gemma4_sound,
        prepare=_with_bounds,
        text_changes=_GEMMA4_TEXT,
        converter=_with_image_settings,
    ),
    "qwen2_audio": _listener("qwen2_audio", "qwen2", _QWEN_EARS),
    "audioflamingo3": _listener("audioflamingo3", "qwen2", _EARS),
    "voxtral": _listener(
        "voxtral",
        "llama",
        _EARS,
        as_run=_pooled,
        accept=("audio_tower",),
        text_changes={"head_dim": 32},
    ),
    "llama4": Setup(
        "llama4",
        "llama4_text",
        {"vision_config": _LLAMA4_EYES},
        size=(42, 42),
        embed=_llama4,
        as_run=_by_columns,
        accept=("vision_tower",),
        converter=None,  # the pinned one gives a norm a name that llama.cpp does not read
        **_STAND_IN,
    ),
    "lfm2_vl": Setup(
        "lfm2_vl",
        "lfm2",
        {"vision_config": _SIGLIP_2 | {"patch_size": 16, "num_patches": 49}}
        | {"projector_hidden_size": 72},
        size=(256, 320),
        embed=_lfm2,
        converter=_with_released_names,
        **_STAND_IN,
    ),
    "gemma3": Setup(
        "gemma3",
        "gemma3_text",
        {"vision_config": _SIGLIP | {"layer_norm_eps": 1e-6}, "mm_tokens_per_image": 9},
        ("Gemma3ImageProcessorPil", _SQUARE | {"image_seq_length": 9}),
        (42, 42),
        converter=_with_released_names,
    ),
    "qwen2_vl": Setup(
        "qwen2_vl",
        "qwen2_vl_text",
        {"vision_config": _QWEN | {"embed_dim": 48, "hidden_size": 256, "mlp_ratio": 3}},
        _QWEN_PROCESSOR,
        (42, 70),
        text_changes=_sections(4, 7, 5),
    ),
    "qwen2_5_vl": Setup(
        "qwen2_5_vl",
        "qwen2_5_vl_text",
        {"vision_config": _QWEN_2_5 | {"fullatt_block_indexes": [1, 3]}},
        _QWEN_PROCESSOR,
        (42, 140),
        text_changes=_sections(4, 7, 5) | {"rms_norm_eps": 1e-6},
    ),
    **{
        kind: Setup(kind, f"{kind}_text", config, _QWEN_PROCESSOR, (42, 42), text_changes=text)
        for kind, config, text in (
            ("qwen3_vl", _TAPPED, _INTERLEAVED | {"num_hidden_layers": 3}),
            ("qwen3_vl_moe", _TAPPED, _INTERLEAVED | {"head_dim": 48, "num_hidden_layers": 3}),
            ("qwen3_5", {"vision_config": _QWEN_3}, {}),
            ("qwen3_5_moe", {"vision_config": _QWEN_3}, {}),
        )
    },
    "idefics3": _idefics("idefics3", "Idefics3ImageProcessorPil"),
    "smolvlm": _idefics("smolvlm", "SmolVLMImageProcessorPil"),
    "mistral3": Setup(
        "mistral3",
        "ministral3",
        {"vision_config": _PIXTRAL},
        _PIXTRAL_PROCESSOR,
        (42, 70),
        _with_breaks(5),
        tokens=("[IMG_BREAK]",),
    ),
    "lighton_ocr": Setup(
        "lighton_ocr",
        "qwen3",
        {"vision_config": _PIXTRAL},
        _PIXTRAL_PROCESSOR,
        (84, 140),
        converter=_with_class("LightOnOCRForConditionalGeneration"),
    ),
    "llava-pixtral": Setup(
        "llava",
        "mistral",
        {"vision_config": _PIXTRAL | {"hidden_act": "gelu"}, "vision_feature_layer": -1}
        | {"vision_feature_select_strategy": "full"},
        _PIXTRAL_PROCESSOR,
        (42, 70),
        _with_breaks(10),
        tokens=("[IMG_BREAK]",),
    ),
    "llava-clip": Setup(
        "llava",
        "llama",
        {"vision_config": _VIT | {"model_type": "clip_vision_model"}},
        ("CLIPImageProcessorPil", {"size": {"shortest_edge": 42}, "crop_size": 42, **_PIXELS}),
        (42, 42),
        as_run=_class_token_last,
        accept=("vision_tower",),
        converter=None,
    ),
    "llava-siglip": Setup(
        "llava",
        "qwen2",
        {"vision_config": _SIGLIP, "vision_feature_layer": [-3, -1]}
        | {"vision_feature_select_strategy": "full"},
        ("SiglipImageProcessorPil", _SQUARE),
        (42, 42),
        converter=None,
    ),
}
