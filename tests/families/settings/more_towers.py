"""Further multimodal models, most of which only the newer llama.cpp runs or gets right."""

import json

from tests.families import glm5_next, only_wrapped
from tests.families.settings import dense, towers
from tests.families.settings.towers import _PIXELS, _QWEN_2_5, _QWEN_3, _SIGLIP, _SQUARE, _VIT
from tests.families.wrapped import Setup, features
from tests.support import models
from tests.support.models import torch, transformers


def _editing(name, **changes):
    """Return a function that gives a folder's file the keys that releases have."""

    def edit(folder):
        (folder / name).write_text(json.dumps(models.config_of(folder, name) | changes))

    return edit


def _under_model(folder):
    models.save(folder, {f"model.{name}": t for name, t in models.tensors(folder).items()})


def _without_class_position(model):
    """Nothing runs this row, and llama.cpp's converter drops it."""
    model.model.vision_tower.embeddings.position_embedding.weight.data[0] = 0
    return model


def _with_statistics(model):
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.copy_(torch.linspace(0.3, 2, len(tensor)))
    return model


def _granite_sound(model, inputs):
    """Its own feature extractor needs torchaudio. These are its steps."""
    tools = transformers.audio_utils
    filters = tools.mel_filter_bank(257, 80, 0, 8000, 16000)
    window = tools.window_function(400, frame_length=512)
    mel = tools.spectrogram(
        inputs["input_values"][0].numpy(),
        window,
        512,
        160,
        power=2,
        mel_filters=filters,
        log_mel="log10",
    )
    mel = torch.from_numpy(mel).T
    frames = (mel.clamp(min=mel.max() - 8) / 4 + 1)[: len(mel) // 2 * 2].reshape(1, -1, 160)
    return model.model.get_audio_features(frames).pooler_output[0]


def _granite(kind, **encoder):
    ears = {"hidden_dim": 48, "num_layers": 4, "num_heads": 3, "output_dim": 10, "context_size": 25}
    ears |= {"feedforward_mult": 3, "max_pos_emb": 30, "conv_kernel_size": 5, **encoder}
    queries = {"hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 4}
    queries |= {"num_hidden_layers": 2, "cross_attention_frequency": 1}
    queries["encoder_hidden_size"] = 48 * (1 + len(encoder.get("cat_hidden_layers", ())))
    return Setup(
        kind,
        "granite",
        {"encoder_config": ears, "projector_config": queries, "has_lora_adapter": False},
        ("SpeechT5FeatureExtractor", {}),  # it passes the samples on
        (16_000,),
        _granite_sound,
        prepare=_with_statistics,
        converter=None,  # its file lacks the statistics of the batch norms, so cannot come back
        newer=True,
    )


def _granite_streams(model, inputs):
    """A token has the rows of all projectors side by side, in the order of their layers."""
    streams = model.model.get_image_features(**inputs, output_hidden_states=True).deepstack_features
    return torch.cat([rows[0] for _, rows in sorted(streams, key=lambda each: each[0])], 1)


def _granite_vision():
    eyes = _SIGLIP | {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 7}
    eyes |= {"image_size": 56, "layer_norm_eps": 1e-6}
    queries = {"intermediate_size": 72, "num_hidden_layers": 1, "cross_attention_frequency": 1}
    grids, tile = {"image_grid_pinpoints": [[56, 56], [56, 112]]}, {"height": 56, "width": 56}
    config = {"vision_config": eyes, "qformer_config": queries, "downsample_rate": "2/4", **grids}
    config |= {"deepstack_layer_map": [[-5, 3], [-3, 1], [-1, 0]], "spatial_vision_layer": -2}
    config |= {"spatial_target_layers": [2, 4, 5, 7], "vision_feature_select_strategy": "full"}
    return Setup(
        "granite4_vision",
        "granite",
        config,
        ("LlavaNextImageProcessorPil", {"size": tile, "crop_size": tile, **grids, **_PIXELS}),
        (56, 112),
        _granite_streams,
        text_changes={"num_hidden_layers": 8},
        newer=True,
    )


def _vibevoice():
    ears = {"num_filters": 32, "depths": [2, 1, 3], "downsampling_ratios": [4, 5]}
    return Setup(
        "vibevoice_asr",
        "qwen2",
        {
            "acoustic_tokenizer_encoder_config": ears | {"hidden_size": 24},
            "semantic_tokenizer_encoder_config": ears | {"hidden_size": 40},
        },
        ("VibeVoiceAcousticTokenizerFeatureExtractor", {"pad_to_multiple_of": 20}),
        (600,),
        lambda model, inputs: model.model.get_audio_features(**inputs, sample=False).pooler_output,
        options={"sampling_rate": 24000},
        newer=True,
    )


def _rows(model, inputs):
    return model.model.get_image_features(inputs["pixel_values"]).pooler_output.flatten(0, -2)


def _minicpm(kind, size, ends=lambda model, rows: rows, **config):
    def embed(model, inputs):
        return ends(model, features(model, inputs))

    eyes = _VIT | {"patch_size": 2, "image_size": 140, "layer_norm_eps": 1e-6}
    mode = {"downsample_mode": config.get("downsample_mode", "16x")}
    processor = {"patch_size": 2, "scale_resolution": size, "max_slice_nums": 4, **mode, **_PIXELS}
    return Setup(
        kind,
        "qwen3_5_text",
        {"vision_config": eyes, "insert_layer_id": 1, **config},
        ("MiniCPMV4_6ImageProcessorPil", processor),
        (size, size),
        embed,
        tokens=() if kind == "minicpmv4_7" else ("<image>", "</image>", "<slice>", "</slice>"),
        newer=True,
        **(
            {"converter": None} if mode["downsample_mode"] == "4x" else {}
        ),  # it drops the first merger
    )


def _unified_image(model, inputs):
    grid = inputs["pixel_values"].unfold(2, 6, 6).unfold(3, 6, 6).permute(0, 2, 3, 4, 5, 1)
    rows, columns = torch.meshgrid(*map(torch.arange, grid.shape[1:3]), indexing="ij")
    places = torch.stack([columns.flatten(), rows.flatten()], 1)[None]
    return model.model.embed_vision(grid.flatten(3).flatten(1, 2), places).pooler_output[0]


def _unified(processor, size, embed, **more):
    eyes = {"patch_size": 2, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 20}
    config = {"vision_config": eyes, "audio_config": {}}
    return Setup(
        "gemma4_unified",
        "gemma4_unified_text",
        config,
        processor,
        size,
        embed,
        text_changes={"pad_token_id": 0},
        converter=towers._with_image_settings,
        newer=True,
        **more,
    )


def _muse(model, inputs):
    """Without its last norm, which llama.cpp's language model applies to every token."""
    grid = inputs["pixel_values"][0].unfold(1, 7, 7).unfold(2, 7, 7).permute(1, 2, 0, 3, 4)
    frames, sizes = grid.flatten(2).flatten(0, 1).repeat(1, 2), torch.tensor([[1, *grid.shape[:2]]])
    states = model.model.vision_tower(frames, sizes).last_hidden_state
    return model.model.vision_projection(model.model.vision_adapter(states))


def _with_repeated_edges(model):
    model.model.vision_tower.patch_embedder.interpolation_padding = "border"


def _with_large_positions(model):
    model.model.vision_tower.patch_embedder.position_embedding_table.weight.data *= 32
    return model


def _inkling(kind):
    def embed(model, inputs):
        """Its own processor needs torchvision."""
        grid = inputs["pixel_values"][0].unfold(1, 14, 14).unfold(2, 14, 14).permute(1, 2, 3, 4, 0)
        sizes = torch.tensor([[1, *grid.shape[:2]]])
        return model.model.get_image_features(grid.flatten(0, 1), sizes).pooler_output[0]

    eyes = {key: value for key, value in _VIT.items() if key != "image_size"}
    eyes |= {"posemb_grid_size": 8, "projection_hidden_dim": 72, "text_hidden_size": 256}
    config = {"vision_config": eyes | {"projector_bias": kind == "inkling2"}}
    return Setup(
        kind,
        f"{kind}_text",
        config,
        size=(42, 70),
        embed=embed,
        targets=r".*vision_tower.*(_proj|fc.|linear_.)",
        newer=True,
        **towers._STAND_IN,
    )


def _heard(model, inputs):
    mask = inputs.get("input_features_mask", inputs.get("attention_mask"))
    output = model.model.get_audio_features(inputs["input_features"], mask)
    return output.pooler_output.flatten(0, -2)


_AREAS = {"min_pixels": 100, "max_pixels": 10**6}
_INTERN = _VIT | {
    "num_hidden_layers": 4,
    "attention_bias": True,
    "architectures": ["InternVisionModel"],
}
_CODER = {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1, "embed_dim": 8}
_CODER |= {"latent_channels": 8, "num_embeddings": 16, "projection_dim": 256}
_JANUS = {k: v for k, v in _VIT.items() if k != "intermediate_size"}
_HUNYUAN = {k: v for k, v in _VIT.items() if k not in ("image_size", "layer_norm_eps")}
_LFM3 = _HUNYUAN | {"num_key_value_heads": 1, "layer_types": ["full_attention", "conv", "conv"]}
_MUSE = _HUNYUAN | {"num_hidden_layers": 5, "pos_emb_height": 4, "pos_emb_width": 4}
_STEP = {"layer_types": ["full_attention", "sliding_attention"], "pad_token_id": 0}
_STEP |= {"rope_theta": [300.0, 40.0], "partial_rotary_factors": [0.5, 1.0]}
_STRETCHED = {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0, "rope_theta": 10000.0}

WRAPPED = {
    "internvl": Setup(
        "internvl",
        "qwen2",
        {"vision_config": _INTERN},
        ("GotOcr2ImageProcessorPil", _SQUARE),
        (42, 42),
        _rows,
        converter=_under_model,
        newer=True,
    ),
    "cohere2_vision": Setup(
        "cohere2_vision",
        "cohere2",
        {"vision_config": _SIGLIP, "alignment_intermediate_size": 144},
        ("GotOcr2ImageProcessorPil", _SQUARE | {"max_patches": 5}),  # its own needs torchvision
        (42, 42),
        _rows,
        text_changes={
            "logit_scale": 1.0
        },  # transformers ignores it here, unlike vLLM and llama.cpp
        converter=towers._with_released_names,
        newer=True,
    ),
    "janus": Setup(
        "janus",
        "llama",
        {"vision_config": _JANUS | {"mlp_ratio": 1.5, "projection_dim": 256}}
        | {"vq_config": _CODER | {"image_token_embed_dim": 24}},
        ("JanusImageProcessorPil", _SQUARE),
        (42, 42),
        _rows,
        accept=("vq_config",),
        targets=r".*\.(q_proj|fc2)",
    ),
    "exaone4_5": Setup(
        "exaone4_5",
        "exaone4",
        {"vision_config": _QWEN_2_5 | {"fullatt_block_indexes": [1, 3], "num_key_value_heads": 1}},
        towers._QWEN_PROCESSOR,
        (42, 140),
        converter=_editing("preprocessor_config.json", **_AREAS),
        newer=True,
    ),
    "qwen4_exp": Setup(
        "qwen4_exp",
        "qwen4_exp_text",
        {"vision_config": _QWEN_3},
        towers._QWEN_PROCESSOR,
        (42, 42),
        newer=True,
    ),
    "glm5_next": Setup(
        "glm5_next",
        glm5_next.NAME,
        {"vision_config": _QWEN_2_5 | {"projection_intermediate_size": 40, "swiglu_limit": 0.4}},
        ("Glm5NextImageProcessorPil", {"patch_size": 7, "min_image_tokens": 2, **_PIXELS}),
        (42, 70),
        text_changes=glm5_next._TEXT,
        newer=True,
    ),
    "minicpmv4_6": _minicpm("minicpmv4_6", 24),
    "minicpmv4_7": _minicpm("minicpmv4_7", 24),
    "minicpm_ocr": _minicpm("minicpm_ocr", 24, downsample_mode="4x"),
    "qwen3_asr": Setup(
        "qwen3_asr",
        "qwen3",
        {"audio_config": towers._QWEN_EARS | {"downsample_hidden_size": 6, "output_dim": 256}}
        | {"pad_token_id": 0, "eos_token_id": 2},
        ("Qwen3ASRFeatureExtractor", {}),
        (160_000,),
        _heard,
        options={"return_attention_mask": True},
        converter=None,  # it needs the names and keys of the first release's own code
        newer=True,
    ),
    "gemma4_unified": _unified(
        ("SiglipImageProcessorPil", {"do_normalize": False}),
        (48, 72),
        _unified_image,
        options={"do_resize": False, "do_normalize": False},
    ),
    "gemma4_unified-audio": _unified(("Gemma4UnifiedAudioFeatureExtractor", {}), (6400,), _heard),
    "granite_speech": _granite("granite_speech"),
    "granite_speech_plus": _granite("granite_speech_plus", cat_hidden_layers=[0, 3]),
    "lfm3_vl": Setup(
        "lfm3_vl",
        "lfm3",
        {"vision_config": _LFM3, "projector_hidden_size": 72},
        towers._QWEN_PROCESSOR,
        (42, 70),
        converter=_editing("config.json", downsample_factor=2, projector_layer_norm_eps=1e-6),
        newer=True,
    ),
    "muse_glimmer": Setup(
        "muse_glimmer",
        "muse_glimmer_text",
        {"vision_config": _MUSE, "out_hidden_size": 192, "projector_hidden_size": 72},
        size=(84, 112),
        as_run=_with_repeated_edges,
        prepare=_with_large_positions,
        accept=("vision_tower",),
        embed=_muse,
        converter=None,  # its file has only the sum of two kernels, so cannot come back
        newer=True,
        **towers._STAND_IN,
    ),
    "step3p7": Setup(
        "step3p7",
        "step3p5",
        {"vision_config": _JANUS | {"image_size": 56, "mlp_ratio": 1.5}},
        ("SiglipImageProcessorPil", _PIXELS),
        (56, 56),
        lambda model, inputs: features(model, {"pixel_values": inputs["pixel_values"]}),
        options={"do_resize": False},
        targets=r".*(multi_modal_projector|vision_model.*(fc.|out_proj))",  # q, k and v are joined
        text_changes=_STEP,
        converter=None,  # it takes only the sizes of the release
        newer=True,
    ),
    "minimax_m3_vl": Setup(
        "minimax_m3_vl",
        "minimax_m3_vl_text",
        {"vision_config": _VIT | {"hidden_size": 240}, "projector_hidden_size": 72},
        towers._QWEN_PROCESSOR,
        (42, 70),
        options={"do_resize": False},
        newer=True,
    ),
    "granite4_vision": _granite_vision(),
    "vibevoice_asr": _vibevoice(),
    "inkling2": _inkling("inkling2"),
    "inkling2_loop": _inkling("inkling2_loop"),
    "mistral_large4": Setup(
        "mistral_large4",
        "mistral_large4_text",
        {"vision_config": towers._PIXTRAL},
        towers._PIXTRAL_PROCESSOR,
        (42, 70),
        towers._with_breaks(5),
        prepare=only_wrapped.with_even_growth,
        targets=r".*linear_.",
        text_changes=only_wrapped.MISTRAL_LARGE4,
        tokens=("[IMG_BREAK]",),
        converter=None,  # it reads only Mistral's own params.json
        newer=True,
    ),
    "hunyuan_vl": Setup(
        "hunyuan_vl",
        "hunyuan_vl_text",
        {"vision_config": _HUNYUAN | {"max_image_size": 56, "rms_norm_eps": 1e-3}},
        ("HunYuanVLImageProcessorPil", {"patch_size": 7, **_AREAS, **_PIXELS}),
        (42, 70),
        text_changes={"rope_parameters": _STRETCHED | {"mrope_section": [5, 6, 7, 6]}},
        prepare=_without_class_position,
        converter=_editing("preprocessor_config.json", **_AREAS),
        newer=True,
    ),
}
_MIXTURE = ("enable_moe_block", "num_experts", "top_k_experts", "hidden_size_per_layer_input")
CONFIGS = {
    "gemma4_unified_text": {
        key: value for key, value in dense.CONFIGS["gemma4_text"].items() if key not in _MIXTURE
    }
}
# Its class computes the first three from other keys. Latent attention has keys for every head.
IGNORED = {"mistral_large4_text": ("head_dim", "qk_head_dim", "layer_types", "num_key_value_heads")}
