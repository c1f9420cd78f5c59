"""LFM2: short convolutions in most layers, and attention in the others."""

import math
from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf
from refold.families.common.gguf_layers import attention_layers, has_one_size
from refold.families.common.hf import LAYER, InHf, experts_under
from refold.model.config import TIED, Config
from refold.model.family import Family
from refold.model.mapping.config_map import whole
from refold.model.mapping.table import Table, join, shaped, under
from refold.model.part import Varying, When
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import FULL
from refold.model.parts.recurrent import SHORT_CONVOLUTION, recurs

_WIDTH, _ADJUSTS = "intermediate_size", "block_auto_adjust_ff_dim"
_IN = join("conv_in_gate conv_out_gate conv_in")
_ROWS: Table = {
    "operator_norm": "attn_norm",
    "conv.in_proj": _IN,
    "conv.conv": shaped("conv", "... | 1 | kernel"),
    "conv.out_proj": "conv_out",
    "self_attn.q_layernorm": "q_norm",
    "self_attn.k_layernorm": "k_norm",
    "self_attn.out_proj": "o",
    "ffn_norm": "mlp_norm",
    "feed_forward.w1": "gate",
    "feed_forward.w3": "up",
    "feed_forward.w2": "down",
    "feed_forward.gate": "router",
    "feed_forward.expert_bias{|}": "selection_bias",
}
HF = InHf(
    under(LAYER, _ROWS) | {"model.embedding_norm": "final_norm"},
    experts_under("feed_forward", "w1 w3 w2"),
)
GGUF = InGguf(
    "lfm2",
    under("blk.{layer}.shortconv.", {"in_proj": _IN, "conv": "conv", "out_proj": "conv_out"})
    | {"token_embd_norm": "final_norm"},
    attention_layers(lambda marks, _: {"layer_types": [FULL if m else "conv" for m in marks]})
    | {"shortconv.l_cache": whole("conv_L_cache", required=True)},
    biases="",
    limits=(HEADS_FILL_HIDDEN,),
    claims=lambda keys: has_one_size(keys) and not keys.get("attention.sliding_window"),
)


def _width(facts: Config) -> int:
    factor, step = facts["block_ffn_dim_multiplier"], facts["block_multiple_of"]
    width: int = int(2 * facts[_WIDTH] / 3) if facts[_ADJUSTS] else facts[_WIDTH]
    if facts[_ADJUSTS] and factor is not None:
        return int(math.ceil(int(factor * width) / step) * step)
    return width


def layer_types(facts: Config) -> Config:
    attending, layers = facts.get("full_attn_idxs"), range(facts["num_hidden_layers"])
    kinds = [FULL if attending is None or layer in attending else "conv" for layer in layers]
    return {"layer_types": facts["layer_types"] or kinds}


MIXER = (ATTN_NORM, When(recurs, SHORT_CONVOLUTION, attention(qk_norm="shared")), MLP_NORM)
DEFAULTS = defaults(vocab=65536, kv_heads=8, context=128000, rms_norm_eps=1e-5, rope_theta=1e6)
DEFAULTS |= {TIED: True, "conv_L_cache": 3, "layer_types": None}
_WIDTH_KEY = replace(
    whole(_WIDTH, required=True),
    encode=lambda facts: _width(dict(facts)),
    decode=lambda width, _: {_WIDTH: width, "block_ff_dim": width, _ADJUSTS: False},
)

LFM2 = Family(
    "lfm2",
    "Lfm2ForCausalLM",
    decoder(MIXER, Varying(mlp(), {_WIDTH: _width})),
    defaults(DEFAULTS, hidden=2560, ff=12288, block_multiple_of=256, block_ffn_dim_multiplier=1.0)
    | {_ADJUSTS: True},
    (HF, replace(GGUF, keys={**GGUF.keys, "feed_forward_length": _WIDTH_KEY})),
    biases={" ".join((*_IN.roles, "conv", "conv_out")): "conv_bias"},
    renamed={"norm_eps": "rms_norm_eps"},
    aliases={"tie_embedding": TIED, "block_ff_dim": _WIDTH},
    derive=layer_types,
)

FAMILIES = [LFM2]
