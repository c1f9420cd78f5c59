"""Qwen3-ASR: Whisper's layers, after three convolutions over a second of sound at a time."""

import math

from refold.spellings import (
    INSIDE,
    Config,
    Constant,
    Family,
    Multimodal,
    Spelling,
    audio,
    parts,
    shaped,
    vision,
    written,
)

_STEM = parts.Part(
    parts.roles(
        parts.Trait.FLOAT32,
        stem_1="channel | one row col",
        stem_2="channel | source row col",
        stem_3="channel | source row col",
    ),
    {
        "channel": "downsample_hidden_size",
        "source": "downsample_hidden_size",
        "one": 1,
        "row": 3,
        "col": 3,
    },
)


def _stem_outputs(facts: Config) -> int:
    """Return the width of the stem's output. Each convolution halves the bins."""
    return int(facts["downsample_hidden_size"] * -(-facts["num_mel_bins"] // 8))


def _sinusoids(facts: Config) -> list[list[float]]:
    half = facts["hidden_size"] // 2
    rates = [10000 ** (-i / (half - 1)) for i in range(half)]
    times = range(facts["max_position_embeddings"])
    return [[wave(t * rate) for wave in (math.sin, math.cos) for rate in rates] for t in times]


TOWER = Family(
    name="qwen3_asr_encoder",
    architecture="Qwen3ASREncoder",
    tower=parts.Tower(
        (_STEM, parts.linear("stem", _stem_outputs, "hidden_size")),
        vision.PLAIN_LAYER,
        (parts.FINAL_NORM, parts.projector("hidden_size", "hidden_size", "text_hidden_size")),
    ),
    defaults={
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "hidden_act": "gelu",
        "num_mel_bins": 128,
        "downsample_hidden_size": 480,
        "max_position_embeddings": 13,
        "n_window": 50,
        "n_window_infer": 800,
    },
    biases={
        "stem_1 stem_2 stem_3 attn_norm q k v o mlp_norm up down final_norm project_up project": True
    },
    renamed=audio.WHISPER_RENAMED,
    section="audio_config",
    hf=Spelling(
        rows={
            "model.audio_tower.conv2d1": shaped("stem_1", "channel | ... | row | col"),
            "model.audio_tower.conv2d2": shaped("stem_2", "channel | ... | row | col"),
            "model.audio_tower.conv2d3": shaped("stem_3", "channel | ... | row | col"),
            "model.audio_tower.conv_out": "stem",
            "model.audio_tower.layers.{layer}.self_attn_layer_norm": "attn_norm",
            "model.audio_tower.layers.{layer}.self_attn.q_proj": "q",
            "model.audio_tower.layers.{layer}.self_attn.k_proj": "k",
            "model.audio_tower.layers.{layer}.self_attn.v_proj": "v",
            "model.audio_tower.layers.{layer}.self_attn.out_proj": "o",
            "model.audio_tower.layers.{layer}.final_layer_norm": "mlp_norm",
            "model.audio_tower.layers.{layer}.fc1": "up",
            "model.audio_tower.layers.{layer}.fc2": "down",
            "model.audio_tower.ln_post": "final_norm",
            "model.multi_modal_projector.linear_1": "project_up",
            "model.multi_modal_projector.linear_2": "project",
        },
        keys={
            "audio_config.output_dim": written(lambda facts: facts["text_hidden_size"]),
            "preprocessor.feature_size": vision.repeated("num_mel_bins"),
            "preprocessor.feature_extractor_type": written("Qwen3ASRFeatureExtractor"),
        },
    ),
    gguf=Spelling(
        name="qwen3a",
        engine="tools/mtmd/models/qwen3a.cpp",
        rows=audio.MMPROJ_ROWS
        | {
            "a.conv2d.1": shaped("stem_1", "channel | ... | row | col"),
            "a.conv2d.2": shaped("stem_2", "channel | ... | row | col"),
            "a.conv2d.3": shaped("stem_3", "channel | ... | row | col"),
            "a.conv_out": "stem",
            "mm.a.mlp.1": "project_up",
            "mm.a.mlp.2": "project",
        },
        constants={"a.position_embd.weight": Constant(_sinusoids)},
        keys={
            **audio.MMPROJ_KEYS,
            "a.conv2d.1.weight": vision.dimensions("downsample_hidden_size"),
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="qwen3_asr",
        architecture="Qwen3ASRForConditionalGeneration",
        releases=("Qwen3-ASR's `-hf` releases",),
        text="qwen3",
        prefixes=INSIDE,
        towers=(TOWER,),
        tokens={"audio_token_id": "<|audio_pad|>"},
    ),
]
