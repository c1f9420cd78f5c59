"""Whisper's encoder as the audio tower of Qwen2-Audio, Audio Flamingo 3 and Voxtral."""

from dataclasses import replace

from refold.families.common import audio, vision
from refold.families.common.defaults import defaults
from refold.families.common.gguf import Limit
from refold.families.common.multimodal import (
    OUTSIDE,
    PROCESSOR,
    WIDTH,
    InMmproj,
    InWrapper,
    Multimodal,
)
from refold.families.llama import LLAMA
from refold.families.qwen2 import QWEN2
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey
from refold.model.mapping.table import Table, shaped, under
from refold.model.part import Part, Parts, Tower, roles
from refold.model.parts.norms import FINAL_NORM
from refold.model.parts.vision import linear, patch_positions, projector
from refold.model.traits import Trait

_FRAMES, _BIAS, _ACTIVATION = "max_source_positions", "projector_bias", "projector_hidden_act"
_STEM = Part(
    roles(Trait.FLOAT32, stem_1="hidden | mel kernel", stem_2="hidden | channel kernel"),
    {"hidden": "hidden_size", "channel": "hidden_size", "mel": "num_mel_bins", "kernel": 3},
)
_KERNELS = {n: shaped(f"stem_{n}", "hidden | ... | kernel") for n in (1, 2)}
_ROWS: Table = {
    **{f"conv{n}": row for n, row in _KERNELS.items()},
    "embed_positions": "positions",
    "layers.{layer}.self_attn_layer_norm": "attn_norm",
    **{f"layers.{{layer}}.self_attn.{role}_proj": role for role in "qkv"},
    "layers.{layer}.self_attn.out_proj": "o",
    "layers.{layer}.final_layer_norm": "mlp_norm",
    "layers.{layer}.fc1": "up",
    "layers.{layer}.fc2": "down",
    "layer_norm": "final_norm",
}
_IN_WRAPPER = InWrapper(
    under("audio_tower.", _ROWS)
    | under("multi_modal_projector.", {"linear_1": "project_up", "linear_2": "project"})
    | {"multi_modal_projector.linear": "join"},
    {f"{PROCESSOR}.feature_size": vision.repeated("num_mel_bins"), _ACTIVATION: _ACTIVATION},
    {f"{PROCESSOR}.feature_extractor_type": "WhisperFeatureExtractor"},
    section="audio_config",
)
_IN_MMPROJ = InMmproj(
    "qwen2a",
    {**audio.MMPROJ_ROWS, **{f"a.conv1d.{n}": row for n, row in _KERNELS.items()}}
    | {"mm.a.fc": "join", "mm.a.mlp.1": "project_up", "mm.a.mlp.2": "project"},
    {**audio.MMPROJ_KEYS, "a.position_embd.weight": vision.dimensions(_FRAMES)},
    modality="audio",
    halves="stem_1 stem_2",
    column_biases="stem_1 stem_2",
)
_BIASES = {"stem_1 stem_2 attn_norm q v o mlp_norm up down final_norm join": True}
_DEFAULTS = defaults({}, hidden=1280, ff=5120, layers=32, heads=20, hidden_act="gelu")
_DEFAULTS |= {"num_mel_bins": 128, _FRAMES: 1500, _ACTIVATION: "gelu"}
_STACK = ConfigKey(
    kind=int, encode=lambda facts: facts["intermediate_size"] // facts["hidden_size"]
)
_POOLS = Limit(
    lambda _: True,
    "averages pairs of frames, which transformers does not, so its embeddings differ",
    refuses=False,
)


def _tower(*last: Parts) -> Tower:
    return Tower((_STEM, patch_positions(_FRAMES)), vision.PLAIN_LAYER, (FINAL_NORM, last))


_VOXTRAL = Family(
    "voxtral_encoder",
    "VoxtralEncoder",
    _tower(projector("intermediate_size", WIDTH, WIDTH)),
    _DEFAULTS,
    (
        _IN_WRAPPER,
        replace(
            _IN_MMPROJ,
            projector="voxtral",
            keys={**_IN_MMPROJ.keys, "audio.projector.stack_factor": _STACK},
            limits=(_POOLS,),
        ),
    ),
    biases=_BIASES,
    renamed={"activation_function": "hidden_act"},
)
_QWEN2 = replace(
    _VOXTRAL,
    name="qwen2_audio_encoder",
    architecture="Qwen2AudioEncoder",
    tower=_tower(linear("join", "hidden_size", WIDTH)),
    spellings=(_IN_WRAPPER, _IN_MMPROJ),
    renamed={**_VOXTRAL.renamed, "d_model": "hidden_size", "encoder_layers": "num_hidden_layers"}
    | {"encoder_attention_heads": "num_attention_heads", "encoder_ffn_dim": "intermediate_size"},
)
_FLAMINGO = replace(
    _VOXTRAL,
    name="audioflamingo3_encoder",
    architecture="AudioFlamingo3Encoder",
    tower=_tower(projector("hidden_size", WIDTH, WIDTH)),
    defaults=_DEFAULTS | {_BIAS: True},
    spellings=(
        replace(_IN_WRAPPER, keys={**_IN_WRAPPER.keys, _BIAS: _BIAS}),
        replace(_IN_MMPROJ, projector="musicflamingo"),
    ),
    biases={**_BIASES, "project_up project": _BIAS},
)

_VOXTRAL_TEXT = defaults(
    {}, vocab=131072, hidden=3072, ff=8192, layers=30, kv_heads=8, head_dim=128
)
_VOXTRAL_TEXT |= defaults({}, context=131072, rms_norm_eps=1e-5, rope_theta=1e8)


def _wrapper(name: str, kind: str, text: Family, tower: Family, **ids: str) -> Multimodal:
    architecture = f"{kind}ForConditionalGeneration"
    return Multimodal(name, architecture, text.name, OUTSIDE, (tower,), ids, any_text=True)


WRAPPERS = [
    _wrapper("qwen2_audio", "Qwen2Audio", QWEN2, _QWEN2, audio_token_index="<|AUDIO|>"),
    _wrapper("audioflamingo3", "AudioFlamingo3", QWEN2, _FLAMINGO, audio_token_id="<sound>"),
    replace(
        _wrapper("voxtral", "Voxtral", LLAMA, _VOXTRAL, audio_token_id="[AUDIO]"),
        text_defaults=_VOXTRAL_TEXT,
    ),
]
