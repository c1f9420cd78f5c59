"""Gemma: norms that multiply by 1 + w, a scaled embedding, and GELU."""

from refold.families.common import mlc
from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.hf import ATTENTION_BIAS
from refold.families.common.rtp_llm import InRtpLlm
from refold.model.family import Family
from refold.model.part import Parts, Tower
from refold.model.parts.attention import attention
from refold.model.parts.decoder import SCALED_EMBEDDING, decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM, rms_norms

TANH_GELU = "gelu_pytorch_tanh"


def tower(*layer: Parts) -> Tower:
    return decoder(*layer, norms=rms_norms(offset=1.0), embedding=SCALED_EMBEDDING)


def in_mlc(name: str, own_fields: str = "", **ignores: str | None) -> mlc.InMlc:
    keys = mlc.keys(f"num_key_value_heads head_dim rms_norm_eps {own_fields}") | {**mlc.BASE}
    constants = {"attention_bias": False, "hidden_activation": TANH_GELU}
    return mlc.InMlc(name, mlc.fused("qkv_proj"), keys, constants, head="tied", ignores=ignores)


_SIZES = defaults(vocab=256000, hidden=3072, ff=24576, layers=28, heads=16, kv_heads=16)
GEMMA = Family(
    "gemma",
    "GemmaForCausalLM",
    tower(ATTN_NORM, attention(), MLP_NORM, mlp()),
    defaults(_SIZES, head_dim=256, hidden_act=TANH_GELU, context=8192, tied=True),
    (InGguf("gemma", head="tied"), in_mlc("gemma"), InRtpLlm("gemma")),
    biases=ATTENTION_BIAS,
    # The released configs say `gelu` and mean the approximation.
    derive=lambda facts: {"hidden_act": TANH_GELU} if facts["hidden_act"] == "gelu" else {},
)

FAMILIES = [GEMMA]
