"""Gemma 4's audio tower, a conformer: attention and a convolution between two MLPs."""

import numpy as np

from refold.spellings import (
    Family,
    Spelling,
    audio,
    clamps,
    mapped,
    megatron,
    parts,
    shaped,
    stored,
    value_map,
    vision,
    written,
)


def _stem(number: int) -> tuple[parts.Part, parts.Part]:
    """Return a convolution that halves time and frequency, and its norm."""
    axes: dict[str, parts.Size] = {
        "outputs": lambda f: f["subsampling_conv_channels"][number],
        "row": 3,
        "col": 3,
    }
    axes["inputs"] = lambda f: [1, *f["subsampling_conv_channels"]][number]
    kernel = parts.roles(parts.Trait.FLOAT32, **{f"stem_{number}": "outputs | inputs row col"})
    return parts.Part(kernel, axes), parts.norm_over(f"stem_{number}_norm", axes["outputs"])


_STEM_OUT = parts.linear(
    "stem_out",
    lambda f: f["subsampling_conv_channels"][0] // 4 * f["subsampling_conv_channels"][1],
    "hidden_size",
)
_MIXERS = parts.Part(
    parts.roles(k_distance="hidden | channel", q_scale="dim", conv_in="half hidden | channel")
    | parts.roles(conv_out="hidden | channel")
    | parts.roles(parts.Trait.FLOAT32, conv="hidden | kernel"),
    {"hidden": "hidden_size", "channel": "hidden_size", "dim": "head_dim", "half": 2, "kernel": 5},
)
_SOFTPLUS = value_map("softplus", lambda x: np.logaddexp(x, 0), lambda x: np.log(np.expm1(x)))
_NORMS = (
    "mlp_norm mlp_out_norm attn_norm attn_out_norm conv_in_norm "
    "conv_out_norm second_mlp_norm second_mlp_out_norm out_norm"
)
_HF_LINEARS = {
    "model.audio_tower.layers.{layer}.feed_forward1.ffw_layer_1": "up",
    "model.audio_tower.layers.{layer}.feed_forward1.ffw_layer_2": "down",
    "model.audio_tower.layers.{layer}.self_attn.q_proj": "q",
    "model.audio_tower.layers.{layer}.self_attn.k_proj": "k",
    "model.audio_tower.layers.{layer}.self_attn.v_proj": "v",
    "model.audio_tower.layers.{layer}.self_attn.post": "o",
    "model.audio_tower.layers.{layer}.lconv1d.linear_start": "conv_in",
    "model.audio_tower.layers.{layer}.lconv1d.linear_end": "conv_out",
    "model.audio_tower.layers.{layer}.feed_forward2.ffw_layer_1": "second_up",
    "model.audio_tower.layers.{layer}.feed_forward2.ffw_layer_2": "second_down",
}

TOWER = Family(
    name="gemma4_audio",
    architecture="Gemma4AudioModel",
    tower=parts.Tower(
        (_stem(0), _stem(1), _STEM_OUT),
        (
            tuple(map(parts.norm, _NORMS.split())),
            tuple(
                parts.mlp(lambda f: 4 * f["hidden_size"], gated=False, prefix=p)
                for p in ("", "second_")
            ),
            parts.attention(positions=()),
            _MIXERS,
            clamps.clamps(_HF_LINEARS),
        ),
        (
            parts.linear("out", "hidden_size", "output_proj_dims"),
            parts.linear("project", "output_proj_dims", "text_hidden_size"),
        ),
    ),
    defaults={
        "hidden_size": 1024,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "hidden_act": "silu",
        "subsampling_conv_channels": [128, 32],
        "output_proj_dims": 1536,
        "use_clipped_linears": True,
        "conv_kernel_size": 5,
        "attention_chunk_size": 12,
        "attention_context_left": 13,
        "attention_context_right": 0,
        "attention_logit_cap": 50.0,
        "residual_weight": 0.5,
        "rms_norm_eps": 1e-06,
    },
    biases={"out": True},
    section="audio_config",
    hf=Spelling(
        rows=clamps.inside_modules(_HF_LINEARS)
        | {
            "model.audio_tower.layers.{layer}.feed_forward1.pre_layer_norm": "mlp_norm",
            "model.audio_tower.layers.{layer}.feed_forward1.post_layer_norm": "mlp_out_norm",
            "model.audio_tower.layers.{layer}.norm_pre_attn": "attn_norm",
            "model.audio_tower.layers.{layer}.norm_post_attn": "attn_out_norm",
            "model.audio_tower.layers.{layer}.lconv1d.pre_layer_norm": "conv_in_norm",
            "model.audio_tower.layers.{layer}.lconv1d.conv_norm": "conv_out_norm",
            "model.audio_tower.layers.{layer}.feed_forward2.pre_layer_norm": "second_mlp_norm",
            "model.audio_tower.layers.{layer}.feed_forward2.post_layer_norm": "second_mlp_out_norm",
            "model.audio_tower.layers.{layer}.norm_out": "out_norm",
            "model.audio_tower.layers.{layer}.self_attn.relative_k_proj": "k_distance",
            "model.audio_tower.layers.{layer}.self_attn.per_dim_scale{|}": "q_scale",
            "model.audio_tower.layers.{layer}.lconv1d.depthwise_conv1d": shaped(
                "conv", "hidden | 1 | kernel"
            ),
            "model.audio_tower.subsample_conv_projection.layer0.conv": shaped(
                "stem_0", "outputs | inputs | row | col"
            ),
            "model.audio_tower.subsample_conv_projection.layer1.conv": shaped(
                "stem_1", "outputs | inputs | row | col"
            ),
            "model.audio_tower.subsample_conv_projection.layer0.norm": "stem_0_norm",
            "model.audio_tower.subsample_conv_projection.layer1.norm": "stem_1_norm",
            "model.audio_tower.subsample_conv_projection.input_proj_linear": "stem_out",
            "model.audio_tower.output_proj": "out",
            "model.embed_audio.embedding_projection": "project",
        },
        keys={
            "processor.feature_extractor.feature_extractor_type": written(
                "Gemma4AudioFeatureExtractor"
            ),
        },
    ),
    gguf=Spelling(
        name="gemma4a",
        engine="tools/mtmd/models/gemma4a.cpp",
        rows=clamps.with_bounds(
            {
                "a.blk.{layer}.ffn_up": "up",
                "a.blk.{layer}.ffn_down": "down",
                "a.blk.{layer}.attn_q": "q",
                "a.blk.{layer}.attn_k": "k",
                "a.blk.{layer}.attn_v": "v",
                "a.blk.{layer}.attn_out": "o",
                "a.blk.{layer}.conv_pw1": "conv_in",
                "a.blk.{layer}.conv_pw2": "conv_out",
                "a.blk.{layer}.ffn_up_1": "second_up",
                "a.blk.{layer}.ffn_down_1": "second_down",
            }
        )
        | {
            "a.blk.{layer}.ffn_norm": "mlp_norm",
            "a.blk.{layer}.ffn_post_norm": "mlp_out_norm",
            "a.blk.{layer}.attn_pre_norm": "attn_norm",
            "a.blk.{layer}.attn_post_norm": "attn_out_norm",
            "a.blk.{layer}.conv_norm": "conv_in_norm",
            "a.blk.{layer}.norm_conv": "conv_out_norm",
            "a.blk.{layer}.ffn_norm_1": "second_mlp_norm",
            "a.blk.{layer}.ffn_post_norm_1": "second_mlp_out_norm",
            "a.blk.{layer}.ln2": "out_norm",
            "a.blk.{layer}.attn_k_rel": "k_distance",
            "a.blk.{layer}.per_dim_scale": mapped("q_scale", _SOFTPLUS),
            "a.blk.{layer}.conv_dw": "conv",
            "a.conv1d.0": shaped("stem_0", "outputs | inputs | row | col"),
            "a.conv1d.1": shaped("stem_1", "outputs | inputs | row | col"),
            "a.conv1d.0.norm": "stem_0_norm",
            "a.conv1d.1.norm": "stem_1_norm",
            "a.input_projection": "stem_out",
            "a.pre_encode.out": "out",
            "mm.a.input_projection": "project",
        },
        keys={
            **audio.MMPROJ_KEYS,
            "audio.feed_forward_length": written(lambda facts: 4 * facts["hidden_size"]),
            "audio.num_mel_bins": written(lambda facts: facts["subsampling_conv_channels"][0]),
            "a.conv1d.1.weight": vision.measured(
                "subsampling_conv_channels", lambda shape, _: shape[1::-1]
            ),
            "a.pre_encode.out.weight": vision.dimensions("output_proj_dims"),
            "a.blk.0.attn_q.input_min": vision.present("use_clipped_linears"),
        },
    ),
    mlx=Spelling(
        engine="mlx_vlm/models/gemma4/audio.py",
        rows=clamps.inside_modules(
            {
                "audio_tower.layers.{layer}.feed_forward1.ffw_layer_1": "up",
                "audio_tower.layers.{layer}.feed_forward1.ffw_layer_2": "down",
                "audio_tower.layers.{layer}.self_attn.q_proj": "q",
                "audio_tower.layers.{layer}.self_attn.k_proj": "k",
                "audio_tower.layers.{layer}.self_attn.v_proj": "v",
                "audio_tower.layers.{layer}.self_attn.post": "o",
                "audio_tower.layers.{layer}.lconv1d.linear_start": "conv_in",
                "audio_tower.layers.{layer}.lconv1d.linear_end": "conv_out",
                "audio_tower.layers.{layer}.feed_forward2.ffw_layer_1": "second_up",
                "audio_tower.layers.{layer}.feed_forward2.ffw_layer_2": "second_down",
            }
        )
        | {
            "audio_tower.layers.{layer}.feed_forward1.pre_layer_norm": "mlp_norm",
            "audio_tower.layers.{layer}.feed_forward1.post_layer_norm": "mlp_out_norm",
            "audio_tower.layers.{layer}.norm_pre_attn": "attn_norm",
            "audio_tower.layers.{layer}.norm_post_attn": "attn_out_norm",
            "audio_tower.layers.{layer}.lconv1d.pre_layer_norm": "conv_in_norm",
            "audio_tower.layers.{layer}.lconv1d.conv_norm": "conv_out_norm",
            "audio_tower.layers.{layer}.feed_forward2.pre_layer_norm": "second_mlp_norm",
            "audio_tower.layers.{layer}.feed_forward2.post_layer_norm": "second_mlp_out_norm",
            "audio_tower.layers.{layer}.norm_out": "out_norm",
            "audio_tower.layers.{layer}.self_attn.relative_k_proj": "k_distance",
            "audio_tower.layers.{layer}.self_attn.per_dim_scale{|}": "q_scale",
            "audio_tower.layers.{layer}.lconv1d.depthwise_conv1d": shaped(
                "conv", "hidden | kernel | 1"
            ),
            "audio_tower.subsample_conv_projection.layer0.conv": stored(
                "stem_0", "outputs | row | col | inputs"
            ),
            "audio_tower.subsample_conv_projection.layer1.conv": stored(
                "stem_1", "outputs | row | col | inputs"
            ),
            "audio_tower.subsample_conv_projection.layer0.norm": "stem_0_norm",
            "audio_tower.subsample_conv_projection.layer1.norm": "stem_1_norm",
            "audio_tower.subsample_conv_projection.input_proj_linear": "stem_out",
            "audio_tower.output_proj": "out",
            "embed_audio.embedding_projection": "project",
        },
        assumes={"hidden_act": "silu"},
    ),
    megatron=megatron.own_module("gemma_vl/modeling_gemma4_vl.py"),
)
