"""Gemma 2: Gemma with four norms, sliding windows and capped logits."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import windows
from refold.families.common.hf import ATTENTION_BIAS, OUTPUT_NORMS, InHf
from refold.families.gemma import GEMMA, TANH_GELU, in_mlc, tower
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import Facts, real, zero_is
from refold.model.parts.attention import attention
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, ATTN_OUT_NORM, MLP_NORM, MLP_OUT_NORM
from refold.model.parts.positions import full_every

SCALAR = "query_pre_attn_scalar"
FINAL_CAP, _ATTENTION_CAP = "final_logit_softcapping", "attn_logit_softcapping"


def derived(facts: Config) -> Config:
    kinds = full_every(facts.get("sliding_window_pattern") or 2, facts)
    return {"hidden_act": facts["hidden_activation"], "layer_types": kinds}


def query_scale(large_layers: int) -> Facts:
    """At one depth llama.cpp scales queries by hidden size / heads, and otherwise by head size."""

    def scalar(facts: Facts) -> int:
        share = facts["hidden_size"] // facts["num_attention_heads"]
        return int(share if facts["num_hidden_layers"] == large_layers else facts["head_dim"])

    return {SCALAR: scalar}


CAPS = {FINAL_CAP: 30.0, _ATTENTION_CAP: 50.0}
_KEYS = {**windows(2, 4096), **{cap: zero_is(CAPS[cap], real(cap)) for cap in reversed(CAPS)}}
GEMMA2 = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    tower(ATTN_NORM, attention(), ATTN_OUT_NORM, MLP_NORM, mlp(), MLP_OUT_NORM),
    defaults(GEMMA.defaults, hidden=2304, ff=9216, layers=26, heads=8, kv_heads=4)
    | {"hidden_activation": TANH_GELU, SCALAR: 256, "sliding_window": 4096, "layer_types": None}
    | CAPS,
    (
        InHf(OUTPUT_NORMS),
        InGguf("gemma2", {}, _KEYS, query_scale(46), head="tied", tolerated=(SCALAR,)),
        in_mlc(
            "gemma2",
            f"{_ATTENTION_CAP} {FINAL_CAP} {SCALAR} sliding_window",
            query_pre_attn_scalar="head_dim",
            attn_logit_softcapping=None,
        ),
    ),
    biases=ATTENTION_BIAS,
    derive=derived,
)

FAMILIES = [GEMMA2]
