"""Whisper's encoder as the audio tower of Qwen2-Audio, Audio Flamingo 3 and Voxtral."""

from refold.spellings import (
    OUTSIDE,
    Family,
    Multimodal,
    Spelling,
    audio,
    computed,
    parts,
    shaped,
    vision,
    with_column_bias,
    written,
    wrong_if,
)

_STEM = parts.Part(
    parts.roles(
        parts.Trait.FLOAT32, stem_1="hidden | mel kernel", stem_2="hidden | channel kernel"
    ),
    {"hidden": "hidden_size", "channel": "hidden_size", "mel": "num_mel_bins", "kernel": 3},
)


def _tower(*last: parts.Parts) -> parts.Tower:
    return parts.Tower(
        (_STEM, parts.patch_positions("max_source_positions")),
        vision.PLAIN_LAYER,
        (parts.FINAL_NORM, last),
    )


_VOXTRAL = Family(
    name="voxtral_encoder",
    architecture="VoxtralEncoder",
    tower=_tower(parts.projector("intermediate_size", "text_hidden_size", "text_hidden_size")),
    defaults={
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "num_hidden_layers": 32,
        "num_attention_heads": 20,
        "hidden_act": "gelu",
        "num_mel_bins": 128,
        "max_source_positions": 1500,
        "projector_hidden_act": "gelu",
    },
    biases={"stem_1 stem_2 attn_norm q v o mlp_norm up down final_norm": True},
    renamed={"activation_function": "hidden_act"},
    section="audio_config",
    hf=Spelling(
        rows={
            "audio_tower.conv1": shaped("stem_1", "hidden | ... | kernel"),
            "audio_tower.conv2": shaped("stem_2", "hidden | ... | kernel"),
            "audio_tower.embed_positions": "positions",
            "audio_tower.layers.{layer}.self_attn_layer_norm": "attn_norm",
            "audio_tower.layers.{layer}.self_attn.q_proj": "q",
            "audio_tower.layers.{layer}.self_attn.k_proj": "k",
            "audio_tower.layers.{layer}.self_attn.v_proj": "v",
            "audio_tower.layers.{layer}.self_attn.out_proj": "o",
            "audio_tower.layers.{layer}.final_layer_norm": "mlp_norm",
            "audio_tower.layers.{layer}.fc1": "up",
            "audio_tower.layers.{layer}.fc2": "down",
            "audio_tower.layer_norm": "final_norm",
            "multi_modal_projector.linear_1": "project_up",
            "multi_modal_projector.linear_2": "project",
        },
        keys={
            "preprocessor.feature_size": vision.repeated("num_mel_bins"),
            "projector_hidden_act": "projector_hidden_act",
            "preprocessor.feature_extractor_type": written("WhisperFeatureExtractor"),
        },
    ),
    gguf=Spelling(
        name="voxtral",
        engine="tools/mtmd/models/whisper-enc.cpp",
        rows=audio.MMPROJ_ROWS
        | {
            "a.conv1d.1": with_column_bias(shaped("stem_1", "hidden | ... | kernel")),
            "a.conv1d.2": with_column_bias(shaped("stem_2", "hidden | ... | kernel")),
            "mm.a.mlp.1": "project_up",
            "mm.a.mlp.2": "project",
        },
        types={"stem_1": "f16", "stem_2": "f16"},
        keys={
            **audio.MMPROJ_KEYS,
            "a.position_embd.weight": vision.dimensions("max_source_positions"),
            "audio.projector.stack_factor": computed(
                lambda f: f["intermediate_size"] // f["hidden_size"]
            ),
        },
        assumes={
            "audio_tower": wrong_if(
                lambda _: True,
                "averages pairs of frames, which transformers does not, so its embeddings differ",
            ),
        },
    ),
)

_QWEN2 = Family(
    name="qwen2_audio_encoder",
    architecture="Qwen2AudioEncoder",
    tower=_tower(parts.linear("join", "hidden_size", "text_hidden_size")),
    defaults={
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "num_hidden_layers": 32,
        "num_attention_heads": 20,
        "hidden_act": "gelu",
        "num_mel_bins": 128,
        "max_source_positions": 1500,
        "projector_hidden_act": "gelu",
    },
    biases={"stem_1 stem_2 attn_norm q v o mlp_norm up down final_norm join": True},
    renamed=audio.WHISPER_RENAMED,
    section="audio_config",
    hf=Spelling(
        rows={
            "audio_tower.conv1": shaped("stem_1", "hidden | ... | kernel"),
            "audio_tower.conv2": shaped("stem_2", "hidden | ... | kernel"),
            "audio_tower.embed_positions": "positions",
            "audio_tower.layers.{layer}.self_attn_layer_norm": "attn_norm",
            "audio_tower.layers.{layer}.self_attn.q_proj": "q",
            "audio_tower.layers.{layer}.self_attn.k_proj": "k",
            "audio_tower.layers.{layer}.self_attn.v_proj": "v",
            "audio_tower.layers.{layer}.self_attn.out_proj": "o",
            "audio_tower.layers.{layer}.final_layer_norm": "mlp_norm",
            "audio_tower.layers.{layer}.fc1": "up",
            "audio_tower.layers.{layer}.fc2": "down",
            "audio_tower.layer_norm": "final_norm",
            "multi_modal_projector.linear": "join",
        },
        keys={
            "preprocessor.feature_size": vision.repeated("num_mel_bins"),
            "projector_hidden_act": "projector_hidden_act",
            "preprocessor.feature_extractor_type": written("WhisperFeatureExtractor"),
        },
    ),
    gguf=Spelling(
        name="qwen2a",
        engine="tools/mtmd/models/whisper-enc.cpp",
        rows=audio.MMPROJ_ROWS
        | {
            "a.conv1d.1": with_column_bias(shaped("stem_1", "hidden | ... | kernel")),
            "a.conv1d.2": with_column_bias(shaped("stem_2", "hidden | ... | kernel")),
            "mm.a.fc": "join",
        },
        types={"stem_1": "f16", "stem_2": "f16"},
        keys={
            **audio.MMPROJ_KEYS,
            "a.position_embd.weight": vision.dimensions("max_source_positions"),
        },
    ),
)

_FLAMINGO = Family(
    name="audioflamingo3_encoder",
    architecture="AudioFlamingo3Encoder",
    tower=_tower(parts.projector("hidden_size", "text_hidden_size", "text_hidden_size")),
    defaults={
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "num_hidden_layers": 32,
        "num_attention_heads": 20,
        "hidden_act": "gelu",
        "num_mel_bins": 128,
        "max_source_positions": 1500,
        "projector_hidden_act": "gelu",
        "projector_bias": True,
    },
    biases={
        "stem_1 stem_2 attn_norm q v o mlp_norm up down final_norm": True,
        "project_up project": "projector_bias",
    },
    renamed={"activation_function": "hidden_act"},
    section="audio_config",
    hf=Spelling(
        rows={
            "audio_tower.conv1": shaped("stem_1", "hidden | ... | kernel"),
            "audio_tower.conv2": shaped("stem_2", "hidden | ... | kernel"),
            "audio_tower.embed_positions": "positions",
            "audio_tower.layers.{layer}.self_attn_layer_norm": "attn_norm",
            "audio_tower.layers.{layer}.self_attn.q_proj": "q",
            "audio_tower.layers.{layer}.self_attn.k_proj": "k",
            "audio_tower.layers.{layer}.self_attn.v_proj": "v",
            "audio_tower.layers.{layer}.self_attn.out_proj": "o",
            "audio_tower.layers.{layer}.final_layer_norm": "mlp_norm",
            "audio_tower.layers.{layer}.fc1": "up",
            "audio_tower.layers.{layer}.fc2": "down",
            "audio_tower.layer_norm": "final_norm",
            "multi_modal_projector.linear_1": "project_up",
            "multi_modal_projector.linear_2": "project",
        },
        keys={
            "preprocessor.feature_size": vision.repeated("num_mel_bins"),
            "projector_hidden_act": "projector_hidden_act",
            "projector_bias": "projector_bias",
            "preprocessor.feature_extractor_type": written("WhisperFeatureExtractor"),
        },
    ),
    gguf=Spelling(
        name="musicflamingo",
        engine="tools/mtmd/models/whisper-enc.cpp",
        rows=audio.MMPROJ_ROWS
        | {
            "a.conv1d.1": with_column_bias(shaped("stem_1", "hidden | ... | kernel")),
            "a.conv1d.2": with_column_bias(shaped("stem_2", "hidden | ... | kernel")),
            "mm.a.mlp.1": "project_up",
            "mm.a.mlp.2": "project",
        },
        types={"stem_1": "f16", "stem_2": "f16"},
        keys={
            **audio.MMPROJ_KEYS,
            "a.position_embd.weight": vision.dimensions("max_source_positions"),
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="qwen2_audio",
        architecture="Qwen2AudioForConditionalGeneration",
        releases=("Qwen2-Audio",),
        text="qwen2",
        any_text=True,
        prefixes=OUTSIDE,
        towers=(_QWEN2,),
        tokens={"audio_token_index": "<|AUDIO|>"},
    ),
    Multimodal(
        name="audioflamingo3",
        architecture="AudioFlamingo3ForConditionalGeneration",
        releases=("Audio Flamingo 3",),
        text="qwen2",
        any_text=True,
        prefixes=OUTSIDE,
        towers=(_FLAMINGO,),
        tokens={"audio_token_id": "<sound>"},
    ),
    Multimodal(
        name="voxtral",
        architecture="VoxtralForConditionalGeneration",
        releases=("Voxtral",),
        text="llama",
        any_text=True,
        prefixes=OUTSIDE,
        towers=(_VOXTRAL,),
        tokens={"audio_token_id": "[AUDIO]"},
        text_defaults={
            "vocab_size": 131072,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "num_hidden_layers": 30,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-05,
            "rope_theta": 100000000.0,
        },
    ),
]
