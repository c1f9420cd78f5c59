"""Mistral: a Llama with a sliding window."""

from dataclasses import replace

from refold.families.common import mlc
from refold.families.common.defaults import defaults
from refold.families.common.rtp_llm import InRtpLlm
from refold.families.llama import GGUF, LLAMA, TOWER
from refold.model.family import Family

_MISTRAL_3 = replace(  # llama.cpp's name for a Mistral that came with a vision tower
    GGUF,
    name="mistral3",
    implied={"sliding_window": None},
    claims=lambda keys: not keys.keys() & {"attention.temperature_scale", "expert_count"},
)
_MLC = mlc.InMlc(
    "mistral",
    mlc.fused("qkv_proj"),
    mlc.keys("num_key_value_heads head_dim rms_norm_eps")
    | {**mlc.BASE, "sliding_window_size": mlc.WINDOW_SIZE},
    {"attention_sink_size": 4},
    head="stored",
)

MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    TOWER,
    defaults(ff=14336, kv_heads=8, context=131072, sliding_window=4096),
    (GGUF.for_kin(), _MISTRAL_3, _MLC, InRtpLlm("mistral")),
    aliases=LLAMA.aliases,
)

FAMILIES = [MISTRAL]
