"""VibeVoice-ASR: two causal ConvNeXts on the waveform, for sound and for meaning, whose sum counts."""

import math
from itertools import accumulate

from refold.spellings import (
    OUTSIDE,
    Config,
    ConfigKey,
    Facts,
    Family,
    Formula,
    Multimodal,
    Spelling,
    Table,
    audio,
    computed,
    float_key,
    int_key,
    parts,
    shaped,
    vision,
    written,
    wrong_if,
)

_WIDTH, _SEMANTIC = "text_hidden_size", "semantic_tokenizer_encoder_config"
_ENCODERS = {"acoustic": "hidden_size", "semantic": "semantic_size"}  # with their outputs' sizes
_KERNEL = "outputs | inputs | kernel"
_SHARED = {
    "channels": 1,
    "kernel_size": 7,
    "rms_norm_eps": 1e-05,
    "num_filters": 32,
    "downsampling_ratios": [2, 2, 4, 5, 5, 8],
    "depths": [3, 3, 3, 3, 3, 3, 8],
    "hidden_act": "gelu",
    "ffn_expansion": 4,
}


def _locate(facts: Config) -> tuple[int, int]:
    """Return a layer's stage, and its number there."""
    starts = [0, *accumulate(facts["depths"])]
    stage = sum(start <= facts[parts.LAYER] for start in starts) - 1
    return stage, facts[parts.LAYER] - starts[stage]


def _name_stage(facts: Config) -> str:
    return f"conv_layers.{stage - 1}" if (stage := _locate(facts)[0]) else "stem"


def _channels(facts: Config) -> int:
    return int(facts["num_filters"] << _locate(facts)[0])


def _entry_kernel(facts: Config) -> int:
    stage = _locate(facts)[0]
    return int(2 * facts["downsampling_ratios"][stage - 1] if stage else facts["kernel_size"])


def _hop(facts: Facts) -> int:
    """Return how many samples become one token."""
    return int(math.prod(facts["downsampling_ratios"]))


def _convolution(
    role: str, inputs: parts.Size, outputs: parts.Size, size: parts.Size
) -> parts.Part:
    axes = {"outputs": outputs, "inputs": inputs, "kernel": size}
    return parts.Part(parts.roles(**{role: "outputs | inputs kernel"}), axes)


def _layer(name: str) -> parts.Parts:
    """Return a block of one encoder, after the convolution that begins its stage if it is first."""
    entry = _convolution(
        f"{name}_entry",
        lambda facts: _channels(facts) // 2 if facts[parts.LAYER] else facts["channels"],
        _channels,
        _entry_kernel,
    )
    vectors = ("norm", "mix_scale", "mlp_norm", "mlp_scale")
    block = (
        *(parts.norm_over(f"{name}_{role}", _channels) for role in vectors),
        parts.linear(f"{name}_mix", "kernel_size", _channels, parts.Trait.FLOAT32),
        parts.linear(f"{name}_up", _channels, lambda f: _channels(f) * f["ffn_expansion"]),
        parts.linear(f"{name}_down", lambda f: _channels(f) * f["ffn_expansion"], _channels),
    )
    return (
        parts.When(lambda facts: not _locate(facts)[1], parts.labelled(_name_stage, entry)),
        parts.labelled(lambda facts: f"{_name_stage(facts)}.stage.{_locate(facts)[1]}", block),
    )


def _ending(name: str, size: str) -> parts.Parts:
    def widest(facts: Config) -> int:
        return int(facts["num_filters"] << len(facts["downsampling_ratios"]))

    head = _convolution(f"{name}_head", widest, size, "kernel_size")
    return (
        parts.labelled(lambda facts: len(facts["depths"]), head),
        parts.projector(size, _WIDTH, _WIDTH, f"{name}_project"),
        parts.norm_over(f"{name}_project_norm", _WIDTH),
    )


def _hf_rows(name: str) -> Table:
    encoder, labelled = f"{name}_tokenizer_encoder", f"{name}_tokenizer_encoder.{{label}}"
    return {
        f"{labelled}.conv.conv": shaped(f"{name}_entry", _KERNEL),
        f"{labelled}.norm": f"{name}_norm",
        f"{labelled}.mixer.conv": shaped(f"{name}_mix", "outputs | 1 | inputs"),
        f"{labelled}.gamma{{|}}": f"{name}_mix_scale",
        f"{labelled}.ffn_norm": f"{name}_mlp_norm",
        f"{labelled}.ffn.linear1": f"{name}_up",
        f"{labelled}.ffn.linear2": f"{name}_down",
        f"{labelled}.ffn_gamma{{|}}": f"{name}_mlp_scale",
        f"{encoder}.head.conv": shaped(f"{name}_head", _KERNEL),
        f"multi_modal_projector.{name}_linear_1": f"{name}_project_up",
        f"multi_modal_projector.{name}_norm": f"{name}_project_norm",
        f"multi_modal_projector.{name}_linear_2": f"{name}_project",
    }


def _mmproj_rows(name: str, number: int) -> Table:
    block = f"a.cnx.{number}.blk.{{layer}}"
    return {
        f"a.cnx.{number}.conv.{{nth}}": shaped(f"{name}_entry", _KERNEL),
        f"{block}.norm": f"{name}_norm",
        f"{block}.dw": f"{name}_mix",
        f"{block}.ls1": f"{name}_mix_scale",
        f"{block}.ffn_norm": f"{name}_mlp_norm",
        f"{block}.ffn_up": f"{name}_up",
        f"{block}.ffn_down": f"{name}_down",
        f"{block}.ls2": f"{name}_mlp_scale",
        f"a.cnx.{number}.conv.{{label}}": shaped(f"{name}_head", _KERNEL),
        f"mm.a.mlp.{2 * number}": f"{name}_project_up",
        f"mm.a.mlp_norm.{2 * number}": f"{name}_project_norm",
        f"mm.a.mlp.{2 * number + 1}": f"{name}_project",
    }


def _of_both(key: str) -> ConfigKey:
    """Return the second encoder's key for what llama.cpp has once, which must be the first's."""
    return ConfigKey(f"semantic_{key}", encode=lambda facts: facts[key])


def _differing(key: str) -> Formula:
    return lambda facts: facts.get(f"semantic_{key}", _SHARED[key]) != facts[key]


TOWER = Family(
    name="vibevoice_acoustic_tokenizer_encoder",
    architecture="VibeVoiceAcousticTokenizerEncoderModel",
    tower=parts.Tower(
        parts.Part(facts=tuple(_SHARED)),
        tuple(map(_layer, _ENCODERS)),
        tuple(_ending(*each) for each in _ENCODERS.items()),
    ),
    defaults={**_SHARED, "hidden_size": 64, "semantic_size": 64, "num_hidden_layers": 26},
    derive=lambda facts: {"num_hidden_layers": sum(facts["depths"])},
    biases={
        f"{name}_{role}": True
        for name in _ENCODERS
        for role in ("entry", "mix", "up", "down", "head", "project_up", "project")
    },
    section="acoustic_tokenizer_encoder_config",
    hf=Spelling(
        rows={**_hf_rows("acoustic"), **_hf_rows("semantic")},
        keys={
            f"{_SEMANTIC}.hidden_size": "semantic_size",
            **{f"{_SEMANTIC}.{key}": _of_both(key) for key in _SHARED},
            f"{_SEMANTIC}.model_type": written("vibevoice_acoustic_tokenizer_encoder"),
            "acoustic_tokenizer_chunk_size": written(lambda facts: 450 * _hop(facts)),
            "preprocessor.pad_to_multiple_of": written(_hop),
            "preprocessor.feature_extractor_type": written(
                "VibeVoiceAcousticTokenizerFeatureExtractor"
            ),
        },
    ),
    gguf=Spelling(
        name="vibevoice_asr",
        engine="tools/mtmd/models/vibevoice-asr.cpp",
        rows={**_mmproj_rows("acoustic", 0), **_mmproj_rows("semantic", 1)},
        types={f"{name}_{role}": "f16" for name in _ENCODERS for role in ("entry", "head")},
        keys={
            **audio.MMPROJ_KEYS,
            "audio.feed_forward_length": written(lambda f: f["hidden_size"] * f["ffn_expansion"]),
            "audio.block_count": vision.repeated("num_hidden_layers"),
            "audio.attention.head_count": written(1),
            "audio.attention.layer_norm_epsilon": float_key("rms_norm_eps"),
            "audio.num_mel_bins": computed(1),  # the one channel of the waveform
            "audio.conv_kernel_size": int_key("kernel_size", required=True),
            "audio.patch_sizes": ConfigKey(
                "downsampling_ratios",
                list,
                required=True,
                encode=lambda facts: [1, *facts["downsampling_ratios"]],
                decode=lambda strides, _: {"downsampling_ratios": strides[1:]},
            ),
            "audio.depths": ConfigKey("depths", list, required=True),
            "a.cnx.0.conv.0.weight": vision.dimensions("num_filters"),
            "a.cnx.0.blk.0.ffn_up.weight": vision.measured(
                "ffn_expansion", lambda shape, _: shape[0] // shape[1]
            ),
            "mm.a.mlp.2.weight": vision.measured("semantic_size", lambda shape, _: shape[1]),
        },
        assumes={
            f"semantic_{key}": wrong_if(_differing(key), f"needs one {key} for both encoders")
            for key in _SHARED
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="vibevoice_asr",
        architecture="VibeVoiceAsrForConditionalGeneration",
        releases=("VibeVoice-ASR",),
        text="qwen2",
        any_text=True,
        prefixes=OUTSIDE,
        towers=(TOWER,),
        tokens={
            "audio_token_id": "<|box_start|>",
            "audio_bos_token_id": "<|object_ref_start|>",
            "audio_eos_token_id": "<|object_ref_end|>",
        },
    )
]
