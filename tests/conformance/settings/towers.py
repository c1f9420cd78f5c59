"""Multimodal models. WRAPPED gives each wrapper, with each of its towers, a tiny model."""

import json

from tests.conformance.wrapped import Setup, features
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


def _idefics(kind, processor):
    tiles = {"size": {"longest_edge": 42}, "max_image_size": {"longest_edge": 42}}
    config = {"vision_config": _VIT, "scale_factor": 3, "pad_token_id": 0}
    return Setup(kind, "llama", config, (processor, tiles | _PIXELS), (42, 42))


WRAPPED = {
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
            ("qwen3_vl", _TAPPED, _INTERLEAVED),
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
