"""Gemma 4's audio tower, a conformer: attention and a convolution between two MLPs."""

import numpy as np

from refold.families.common import audio, vision
from refold.families.common.clamps import CLAMPED, clamps, inside_modules, with_bounds
from refold.families.common.multimodal import WHOLE_PROCESSOR, WIDTH, InMmproj, InWrapper
from refold.model.family import Family
from refold.model.mapping.config_map import written
from refold.model.mapping.table import Table, mapped, shaped, under
from refold.model.mapping.value_maps import value_map
from refold.model.part import Part, Size, Tower, roles
from refold.model.parts.attention import attention
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import norm
from refold.model.parts.vision import linear, norm_over
from refold.model.traits import Trait

_CHANNELS, _OUT = "subsampling_conv_channels", "output_proj_dims"
_SOFTPLUS = value_map("softplus", lambda x: np.logaddexp(x, 0), lambda x: np.log(np.expm1(x)))

# Each role of a layer, with its name in transformers and in an mmproj file.
_LINEARS = {
    "up": ("feed_forward1.ffw_layer_1", "ffn_up"),
    "down": ("feed_forward1.ffw_layer_2", "ffn_down"),
    **{role: (f"self_attn.{role}_proj", f"attn_{role}") for role in "qkv"},
    "o": ("self_attn.post", "attn_out"),
    "conv_in": ("lconv1d.linear_start", "conv_pw1"),
    "conv_out": ("lconv1d.linear_end", "conv_pw2"),
    "second_up": ("feed_forward2.ffw_layer_1", "ffn_up_1"),
    "second_down": ("feed_forward2.ffw_layer_2", "ffn_down_1"),
}
_NORMS = {
    "mlp_norm": ("feed_forward1.pre_layer_norm", "ffn_norm"),
    "mlp_out_norm": ("feed_forward1.post_layer_norm", "ffn_post_norm"),
    "attn_norm": ("norm_pre_attn", "attn_pre_norm"),
    "attn_out_norm": ("norm_post_attn", "attn_post_norm"),
    "conv_in_norm": ("lconv1d.pre_layer_norm", "conv_norm"),
    "conv_out_norm": ("lconv1d.conv_norm", "norm_conv"),
    "second_mlp_norm": ("feed_forward2.pre_layer_norm", "ffn_norm_1"),
    "second_mlp_out_norm": ("feed_forward2.post_layer_norm", "ffn_post_norm_1"),
    "out_norm": ("norm_out", "ln2"),
}
_HF_LINEARS, _GGUF_LINEARS, _HF_NORMS, _GGUF_NORMS = (
    {names[side]: role for role, names in table.items()}
    for table in (_LINEARS, _NORMS)
    for side in (0, 1)
)
_HF_LAYER: Table = {
    **inside_modules(_HF_LINEARS),
    **_HF_NORMS,
    "self_attn.relative_k_proj": "k_distance",
    "self_attn.per_dim_scale{|}": "q_scale",
    "lconv1d.depthwise_conv1d": shaped("conv", "hidden | 1 | kernel"),
}
_GGUF_LAYER: Table = {
    **with_bounds(_GGUF_LINEARS),
    **_GGUF_NORMS,
    "attn_k_rel": "k_distance",
    "per_dim_scale": mapped("q_scale", _SOFTPLUS),
    "conv_dw": "conv",
}
_STEM = [shaped(f"stem_{n}", "outputs | inputs | row | col") for n in (0, 1)]
_IN_WRAPPER = InWrapper(
    under(
        "model.audio_tower.",
        under("layers.{layer}.", _HF_LAYER)
        | {f"subsample_conv_projection.layer{n}.conv": _STEM[n] for n in (0, 1)}
        | {f"subsample_conv_projection.layer{n}.norm": f"stem_{n}_norm" for n in (0, 1)}
        | {"subsample_conv_projection.input_proj_linear": "stem_out", "output_proj": "out"},
    )
    | {"model.embed_audio.embedding_projection": "project"},
    constants={
        f"{WHOLE_PROCESSOR}.feature_extractor.feature_extractor_type": "Gemma4AudioFeatureExtractor"
    },
    section="audio_config",
)
_IN_MMPROJ = InMmproj(
    "gemma4a",
    under("a.blk.{layer}.", _GGUF_LAYER)
    | {f"a.conv1d.{n}": _STEM[n] for n in (0, 1)}
    | {f"a.conv1d.{n}.norm": f"stem_{n}_norm" for n in (0, 1)}
    | {"a.input_projection": "stem_out", "a.pre_encode.out": "out"}
    | {"mm.a.input_projection": "project"},
    {
        **audio.MMPROJ_KEYS,
        "audio.feed_forward_length": written(lambda facts: 4 * facts["hidden_size"]),
        "audio.num_mel_bins": written(lambda facts: facts[_CHANNELS][0]),
        "a.conv1d.1.weight": vision.measured(_CHANNELS, lambda shape, _: shape[1::-1]),
        "a.pre_encode.out.weight": vision.dimensions(_OUT),
        "a.blk.0.attn_q.input_min": vision.present(CLAMPED),
    },
    modality="audio",
)


def _stem(number: int) -> tuple[Part, Part]:
    """A convolution that halves time and frequency, and its norm."""
    axes: dict[str, Size] = {"outputs": lambda f: f[_CHANNELS][number], "row": 3, "col": 3}
    axes["inputs"] = lambda f: [1, *f[_CHANNELS]][number]
    kernel = roles(Trait.FLOAT32, **{f"stem_{number}": "outputs | inputs row col"})
    return Part(kernel, axes), norm_over(f"stem_{number}_norm", axes["outputs"])


_MIXERS = Part(
    roles(k_distance="hidden | channel", q_scale="dim", conv_in="half hidden | channel")
    | roles(conv_out="hidden | channel")
    | roles(Trait.FLOAT32, conv="hidden | kernel"),
    {"hidden": "hidden_size", "channel": "hidden_size", "dim": "head_dim", "half": 2, "kernel": 5},
)
_MLPS = tuple(mlp(lambda f: 4 * f["hidden_size"], gated=False, prefix=p) for p in ("", "second_"))
_STEM_OUT = linear("stem_out", lambda f: f[_CHANNELS][0] // 4 * f[_CHANNELS][1], "hidden_size")

TOWER = Family(
    "gemma4_audio",
    "Gemma4AudioModel",
    Tower(
        (_stem(0), _stem(1), _STEM_OUT),
        (tuple(map(norm, _NORMS)), _MLPS, attention(positions=()), _MIXERS, clamps(_HF_LINEARS)),
        (linear("out", "hidden_size", _OUT), linear("project", _OUT, WIDTH)),
    ),
    {"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8, "hidden_act": "silu"}
    | {_CHANNELS: [128, 32], _OUT: 1536, CLAMPED: True, "conv_kernel_size": 5}
    | {"attention_chunk_size": 12, "attention_context_left": 13, "attention_context_right": 0}
    | {"attention_logit_cap": 50.0, "residual_weight": 0.5, "rms_norm_eps": 1e-6},
    (_IN_WRAPPER, _IN_MMPROJ),
    biases={"out": True},
)
