"""Granite Speech: a Conformer, and two layers in which a few queries attend to each window of it."""

from dataclasses import replace
from typing import Any

from refold.spellings import (
    ABSENT,
    OUTSIDE,
    Assumption,
    Config,
    ConfigKey,
    Constant,
    Facts,
    Family,
    Fold,
    Multimodal,
    Spelling,
    audio,
    bool_key,
    int_key,
    join,
    parts,
    q_former,
    shaped,
    vision,
    written,
)

_HIDDEN, _WIDTH = "hidden_size", "query_size"
_TAPS = "cat_hidden_layers"  # whose outputs lie beside the last one's. 0 is the first's input


def _channels(facts: Config) -> int:
    return int(facts[_HIDDEN] * facts["conv_expansion_factor"])


def _heard(facts: Config) -> int:
    return int(facts[_HIDDEN] * (1 + len(facts[_TAPS] or ())))


def _mlp_size(facts: Facts) -> int:
    return int(facts[_HIDDEN] * facts["feedforward_mult"])


def _batch_scale(weight: Any, variance: Any) -> Any:
    return weight / (variance + 1e-5) ** 0.5


def _batch_shift(weight: Any, variance: Any, bias: Any, mean: Any) -> Any:
    return bias - mean * _batch_scale(weight, variance)


_CONFORMER: parts.Parts = (
    (parts.MLP_NORM, parts.mlp(_mlp_size, gated=False)),
    (parts.ATTN_NORM, parts.attention(positions=())),
    parts.linear("distances", "head_dim", lambda f: 2 * f["max_pos_emb"] + 1, parts.Trait.FLOAT32),
    parts.norm("conv_norm"),
    parts.linear("conv_up", _HIDDEN, lambda facts: 2 * _channels(facts), parts.Trait.FLOAT32),
    parts.linear("conv", "conv_kernel_size", _channels, parts.Trait.FLOAT32),
    *(parts.norm_over(role, _channels) for role in ("batch_norm", "batch_mean", "batch_variance")),
    parts.linear("conv_down", _channels, _HIDDEN, parts.Trait.FLOAT32),
    (parts.norm("second_norm"), parts.mlp(_mlp_size, gated=False, prefix="second_")),
    parts.norm("last_norm"),
)
# Midway, its guess at each letter is added to its state.
_LETTERS = parts.projector(_HIDDEN, "output_dim", _HIDDEN, "letters")

_QUERY_LAYER = q_former.layer(_WIDTH, _heard)
_QUERY_ROLES = {f"{role}_{n}": (n, row) for n in range(2) for role, row in _QUERY_LAYER.items()}
_Q_FORMER = (
    parts.linear(
        "queries", _WIDTH, lambda f: f["window_size"] // f["downsample_rate"], parts.Trait.FLOAT32
    ),
    parts.norm_over("queries_norm", _WIDTH),
    *(row.part(role) for role, (_, row) in _QUERY_ROLES.items()),
    parts.linear("project", _WIDTH, "text_hidden_size"),
    parts.Part(facts=(_TAPS,)),
)

TOWER = Family(
    name="granite_speech_encoder",
    architecture="GraniteSpeechCTCEncoder",
    tower=parts.Tower(
        parts.linear("stem", "num_mel_bins", _HIDDEN), _CONFORMER, (_LETTERS, _Q_FORMER)
    ),
    defaults={
        "hidden_size": 1024,
        "num_hidden_layers": 10,
        "num_attention_heads": 8,
        "hidden_act": "silu",
        "num_mel_bins": 160,
        "feedforward_mult": 4,
        "output_dim": 42,
        "context_size": 200,
        "max_pos_emb": 512,
        "conv_kernel_size": 15,
        "conv_expansion_factor": 2,
        _TAPS: None,
        "window_size": 15,
        "downsample_rate": 5,
        "has_lora_adapter": False,
        "query_size": 768,
        "query_mlp_size": 3072,
        "query_heads": 12,
        "query_layers": 2,
        "query_act": "gelu",
        "query_norm_eps": 1e-12,
    },
    biases={
        "stem mlp_norm up down attn_norm o conv_norm conv_up batch_norm conv_down": True,
        "second_norm second_up second_down last_norm letters_up letters queries_norm project": True,
        " ".join(_QUERY_ROLES): True,
    },
    renamed={
        "hidden_dim": "hidden_size",
        "num_layers": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "dim_head": "head_dim",
        "input_dim": "num_mel_bins",
    },
    section="encoder_config",
    hf=Spelling(
        rows={
            "encoder.input_linear": "stem",
            "encoder.out": "letters_up",
            "encoder.out_mid": "letters",
            "encoder.layers.{layer}.ff1.pre_norm": "mlp_norm",
            "encoder.layers.{layer}.ff1.up_proj": "up",
            "encoder.layers.{layer}.ff1.down_proj": "down",
            "encoder.layers.{layer}.attn.pre_norm": "attn_norm",
            "encoder.layers.{layer}.attn.to_q": "q",
            "encoder.layers.{layer}.attn.to_kv": join("k v"),
            "encoder.layers.{layer}.attn.to_out": "o",
            "encoder.layers.{layer}.attn.rel_pos_emb": "distances",
            "encoder.layers.{layer}.conv.norm": "conv_norm",
            "encoder.layers.{layer}.conv.up_conv": shaped("conv_up", "outputs | inputs | 1"),
            "encoder.layers.{layer}.conv.depth_conv.conv": shaped("conv", "outputs | 1 | inputs"),
            "encoder.layers.{layer}.conv.batch_norm": "batch_norm",
            "encoder.layers.{layer}.conv.batch_norm.running_mean{|}": "batch_mean",
            "encoder.layers.{layer}.conv.batch_norm.running_var{|}": "batch_variance",
            "encoder.layers.{layer}.conv.down_conv": shaped("conv_down", "outputs | inputs | 1"),
            "encoder.layers.{layer}.ff2.pre_norm": "second_norm",
            "encoder.layers.{layer}.ff2.up_proj": "second_up",
            "encoder.layers.{layer}.ff2.down_proj": "second_down",
            "encoder.layers.{layer}.post_norm": "last_norm",
            "projector.query{|}": shaped("queries", "1 | outputs | inputs"),
            "projector.qformer.layernorm": "queries_norm",
            "projector.linear": "project",
            **{
                f"projector.qformer.encoder.layer.{n}.{row.hf}": role
                for role, (n, row) in _QUERY_ROLES.items()
            },
        },
        constants={"encoder.layers.{layer}.conv.batch_norm.num_batches_tracked": Constant(0)},
        keys={
            "window_size": "window_size",
            "downsample_rate": "downsample_rate",
            "has_lora_adapter": bool_key("has_lora_adapter", True),
            "projector_config.hidden_size": "query_size",
            "projector_config.intermediate_size": "query_mlp_size",
            "projector_config.num_attention_heads": "query_heads",
            "projector_config.num_hidden_layers": int_key("query_layers", 12),
            "projector_config.hidden_act": "query_act",
            "projector_config.layer_norm_eps": "query_norm_eps",
            "projector_config.encoder_hidden_size": written(lambda facts: _heard(dict(facts))),
            "projector_config.cross_attention_frequency": written(1),
            "projector_config.model_type": written("blip_2_qformer"),
            "preprocessor.projector_window_size": vision.repeated("window_size"),
            "preprocessor.projector_downsample_rate": vision.repeated("downsample_rate"),
            "preprocessor.feature_extractor_type": written("GraniteSpeechFeatureExtractor"),
        },
    ),
    gguf=Spelling(
        name="granite_speech",
        engine="tools/mtmd/models/granite-speech.cpp",
        rows=audio.MMPROJ_ROWS
        | {
            "a.input_projection": "stem",
            "a.enc_ctc_out": "letters_up",
            "a.enc_ctc_out_mid": "letters",
            "a.blk.{layer}.ffn_norm": "mlp_norm",
            "a.blk.{layer}.attn_rel_pos_emb{|}": "distances",
            "a.blk.{layer}.norm_conv": "conv_norm",
            "a.blk.{layer}.conv_pw1": "conv_up",
            "a.blk.{layer}.conv_dw": "conv",
            "a.blk.{layer}.conv_pw2": "conv_down",
            "a.blk.{layer}.ffn_norm_1": "second_norm",
            "a.blk.{layer}.ffn_up_1": "second_up",
            "a.blk.{layer}.ffn_down_1": "second_down",
            "a.blk.{layer}.ln2": "last_norm",
            # llama.cpp takes the batch norm as one scale and shift. These are for the way back.
            "a.blk.{layer}.unused_batch_norm": "batch_norm",
            "a.blk.{layer}.unused_batch_mean": "batch_mean",
            "a.blk.{layer}.unused_batch_variance": "batch_variance",
            "a.proj_query{|}": shaped("queries", "1 | outputs | inputs"),
            "a.proj_norm": "queries_norm",
            "a.proj_linear": "project",
            **{f"a.proj_blk.{n}.{row.gguf}": role for role, (n, row) in _QUERY_ROLES.items()},
        },
        folds={
            "a.blk.{layer}.conv_norm.weight": Fold(_batch_scale, "batch_norm batch_variance"),
            "a.blk.{layer}.conv_norm.bias": Fold(
                _batch_shift, "batch_norm batch_variance batch_norm.bias batch_mean"
            ),
        },
        keys={
            **audio.MMPROJ_KEYS,
            "audio.feed_forward_length": ConfigKey(
                "feedforward_mult",
                int,
                encode=_mlp_size,
                decode=lambda size, facts: {"feedforward_mult": size // facts[_HIDDEN]},
            ),
            "audio.chunk_size": int_key("context_size", required=True),
            "audio.conv_kernel_size": int_key("conv_kernel_size", required=True),
            "audio.max_pos_emb": int_key("max_pos_emb", required=True),
            "audio.projector.window_size": int_key("window_size", required=True),
            "audio.projector.downsample_rate": int_key("downsample_rate", required=True),
            "audio.projector.head_count": int_key("query_heads", required=True),
            "a.enc_ctc_out.weight": vision.dimensions("output_dim"),
            "a.blk.0.conv_dw.weight": vision.measured(
                "conv_expansion_factor", lambda shape, facts: shape[0] // facts[_HIDDEN]
            ),
            "a.proj_blk.0.ffn_up.weight": vision.dimensions("query_mlp_size", "query_size"),
        },
        assumes={
            "has_lora_adapter": Assumption(
                False,
                remedy="The model hears only with the adapter beside it. Merge that with --lora, for a model that always hears, and accept this.",
            )
        },
    ),
)
_GGUF = TOWER.spelling("gguf")
_TAPPED = {"audio.feature_layer": ConfigKey(_TAPS, list, encode=lambda f: f[_TAPS] or ABSENT)}
PLUS_TOWER = replace(
    TOWER, name="granite_speech_plus_encoder", gguf=replace(_GGUF, keys={**_GGUF.keys, **_TAPPED})
)
_TOKENS = {"audio_token_index": "<|audio|>"}

WRAPPERS = [
    Multimodal(
        name="granite_speech",
        architecture="GraniteSpeechForConditionalGeneration",
        releases=("Granite Speech",),
        text="granite",
        any_text=True,
        prefixes=OUTSIDE,
        towers=(TOWER,),
        tokens=_TOKENS,
    ),
    Multimodal(
        name="granite_speech_plus",
        architecture="GraniteSpeechPlusForConditionalGeneration",
        releases=("Granite Speech Plus",),
        text="granite",
        any_text=True,
        prefixes=OUTSIDE,
        towers=(PLUS_TOWER,),
        tokens=_TOKENS,
    ),
]
