"""MPT: ALiBi, LayerNorm, and no biases."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import FUSED_QKV, InGguf
from refold.families.common.hf import InHf
from refold.families.olmo import CLAMP
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey
from refold.model.mapping.table import Table, join
from refold.model.parts.attention import attention
from refold.model.parts.decoder import EVEN_HEADS, decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS, MLP_NORM
from refold.model.parts.positions import ALIBI

_ROWS: Table = {
    "transformer.wte": "embed",
    "transformer.blocks.{layer}.norm_1": "attn_norm",
    "transformer.blocks.{layer}.attn.Wqkv": join("q k v"),
    "transformer.blocks.{layer}.attn.out_proj": "o",
    "transformer.blocks.{layer}.norm_2": "mlp_norm",
    "transformer.blocks.{layer}.ffn.up_proj": "up",
    "transformer.blocks.{layer}.ffn.down_proj": "down",
    "transformer.norm_f": "final_norm",
}
_RATIO, _SLOPE = "expansion_ratio", "alibi_bias_max"
_ATTENTION = {"clip_qkv": None, "softmax_scale": None, "prefix_lm": False, _SLOPE: 8}
_RENAMED = {f"attn_config.{key}": key for key in _ATTENTION} | {"attn_config.alibi": "uses_alibi"}
_FIXED_SLOPE = f"Without remote code, transformers runs MPT with {_SLOPE} = 8, unlike this model."
_KEYS = {
    "feed_forward_length": ConfigKey(
        "intermediate_size", int, decode=lambda size, f: {_RATIO: size // f["hidden_size"]}
    ),
    "attention.clamp_kqv": CLAMP,
    "attention.max_alibi_bias": ConfigKey(_SLOPE, float, 0, decode=lambda x, _: {_SLOPE: int(x)}),
}

MPT = Family(
    "mpt",
    "MptForCausalLM",
    decoder(
        ATTN_NORM,
        attention(positions=ALIBI),
        EVEN_HEADS,
        MLP_NORM,
        mlp(gated=False),
        norms=LAYER_NORMS,
    ),
    defaults({}, vocab=50368, hidden=2048, layers=24, heads=16, context=2048, tied=True)
    | {"layer_norm_eps": 1e-5, _RATIO: 4, "logit_scale": None, **_ATTENTION}
    | {"uses_alibi": True, "norm_type": "low_precision_layernorm"},
    (
        InHf(_ROWS, warnings={_FIXED_SLOPE: lambda facts: facts[_SLOPE] != 8}),
        InGguf("mpt", FUSED_QKV, _KEYS, pre_tokenizer="mpt"),
    ),
    renamed={"d_model": "hidden_size", "n_heads": "num_attention_heads"}
    | {"n_layers": "num_hidden_layers", "max_seq_len": "max_position_embeddings"}
    | {"layer_norm_epsilon": "layer_norm_eps", **_RENAMED},
    derive=lambda f: {"intermediate_size": f[_RATIO] * f["hidden_size"], "hidden_act": "gelu"},
)

FAMILIES = [MPT]
