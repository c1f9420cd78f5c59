"""Gemma 1, 2 and 3: norms that multiply by 1 + w, a scaled embedding, and GELU."""

from refold.families.common import mlc
from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import windows
from refold.families.common.gguf_limits import NEEDS_WINDOW
from refold.families.common.hf import ATTENTION_BIAS, OUTPUT_NORMS, InHf
from refold.families.common.rtp_llm import InRtpLlm
from refold.mapping.config_map import Facts, computed, real, zero_is
from refold.model.config import Config, with_local_scaling
from refold.model.family import Family
from refold.model.part import Parts, Tower
from refold.model.parts.attention import attention
from refold.model.parts.decoder import SCALED_EMBEDDING, decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, ATTN_OUT_NORM, MLP_NORM, MLP_OUT_NORM, rms_norms
from refold.model.parts.positions import full_every

TANH_GELU = "gelu_pytorch_tanh"
_SCALAR, _FINAL_CAP, _ATTENTION_CAP = (
    "query_pre_attn_scalar",
    "final_logit_softcapping",
    "attn_logit_softcapping",
)


def _tower(*layer: Parts) -> Tower:
    return decoder(*layer, norms=rms_norms(offset=1.0), embedding=SCALED_EMBEDDING)


def _derived(facts: Config) -> Config:
    kinds = full_every(facts.get("sliding_window_pattern") or 2, facts)
    return {"hidden_act": facts["hidden_activation"], "layer_types": kinds}


def _query_scale(large_layers: int) -> Facts:
    """At one depth llama.cpp scales queries by hidden size / heads, and otherwise by head size."""

    def scalar(facts: Facts) -> int:
        share = facts["hidden_size"] // facts["num_attention_heads"]
        return int(share if facts["num_hidden_layers"] == large_layers else facts["head_dim"])

    return {_SCALAR: scalar}


def _mlc(name: str, own_fields: str = "", **ignores: str | None) -> mlc.InMlc:
    keys = mlc.keys(f"num_key_value_heads head_dim rms_norm_eps {own_fields}") | {**mlc.BASE}
    constants = {"attention_bias": False, "hidden_activation": TANH_GELU}
    return mlc.InMlc(name, mlc.fused("qkv_proj"), keys, constants, head="tied", ignores=ignores)


_SIZES = defaults(vocab=256000, hidden=3072, ff=24576, layers=28, heads=16, kv_heads=16)
GEMMA = Family(
    "gemma",
    "GemmaForCausalLM",
    _tower(ATTN_NORM, attention(), MLP_NORM, mlp()),
    defaults(_SIZES, head_dim=256, hidden_act=TANH_GELU, context=8192, tied=True),
    (InGguf("gemma", head="tied"), _mlc("gemma"), InRtpLlm("gemma")),
    biases=ATTENTION_BIAS,
    # The released configs say `gelu` and mean the approximation.
    derive=lambda facts: {"hidden_act": TANH_GELU} if facts["hidden_act"] == "gelu" else {},
)

_CAPS = {_FINAL_CAP: 30.0, _ATTENTION_CAP: 50.0}
_KEYS_2 = {**windows(2, 4096), **{cap: zero_is(_CAPS[cap], real(cap)) for cap in reversed(_CAPS)}}
GEMMA2 = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    _tower(ATTN_NORM, attention(), ATTN_OUT_NORM, MLP_NORM, mlp(), MLP_OUT_NORM),
    defaults(GEMMA.defaults, hidden=2304, ff=9216, layers=26, heads=8, kv_heads=4)
    | {"hidden_activation": TANH_GELU, _SCALAR: 256, "sliding_window": 4096, "layer_types": None}
    | _CAPS,
    (
        InHf(OUTPUT_NORMS),
        InGguf("gemma2", {}, _KEYS_2, _query_scale(46), head="tied", tolerated=(_SCALAR,)),
        _mlc(
            "gemma2",
            f"{_ATTENTION_CAP} {_FINAL_CAP} {_SCALAR} sliding_window",
            query_pre_attn_scalar="head_dim",
            attn_logit_softcapping=None,
        ),
    ),
    biases=ATTENTION_BIAS,
    derive=_derived,
)

_KEYS_3 = {  # the older names are Ollama's
    "rope.freq_base": real("rope_theta", 10000.0, older=("rope.global.freq_base",)),
    **windows(6),
    "rope.freq_base_swa": real("rope_local_base_freq", 10000.0, older=("rope.local.freq_base",)),
    _FINAL_CAP: zero_is(None, real(_FINAL_CAP)),
}
_BOTH_WAYS = "use_bidirectional_attention"
_GGUF_3 = InGguf(
    "gemma3", {}, _KEYS_3, _query_scale(62), tolerated=(_SCALAR,), when=lambda f: not f[_BOTH_WAYS]
)
_EMBEDDER = InGguf(
    "gemma-embedding",
    keys={**_KEYS_3, "attention.causal": computed(False, bool)},
    implied={_BOTH_WAYS: True, _SCALAR: lambda facts: facts["head_dim"]},
    head="none",
    dense_modules=True,
    limits=(NEEDS_WINDOW,),
    tolerated=(_SCALAR,),
)
GEMMA3 = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    _tower(ATTN_NORM, attention(qk_norm="shared"), ATTN_OUT_NORM, MLP_NORM, mlp(), MLP_OUT_NORM),
    defaults(GEMMA2.defaults, vocab=262208, context=131072, rope_theta=1e6)
    | {"rope_local_base_freq": 10000.0, "sliding_window_pattern": 6, **dict.fromkeys(_CAPS)}
    | {_BOTH_WAYS: False, "rope_local_scaling": None},
    (
        InHf(OUTPUT_NORMS, saved=with_local_scaling),
        _GGUF_3,
        _EMBEDDER,
    ),
    biases=ATTENTION_BIAS,
    derive=_derived,
)

FAMILIES = [GEMMA, GEMMA2, GEMMA3]
