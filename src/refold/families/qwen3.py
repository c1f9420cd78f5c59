"""Qwen3: a Llama with norms on q and k."""

from refold.families.common import mlc
from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.hf import ATTENTION_BIAS
from refold.families.common.rerankers import QWEN3_RANKING
from refold.families.common.rtp_llm import UNSCALED, InRtpLlm
from refold.families.qwen2 import MLC_FIELDS, QWEN2
from refold.model.family import Family
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import windows_from

_MLC = mlc.InMlc(
    "qwen3",
    mlc.fused("c_attn"),
    mlc.keys(f"{MLC_FIELDS} head_dim attention_bias"),
    {"dtype": "float32", "attention_bias": False},
    prefill_chunk=2048,
)

QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    decoder(ATTN_NORM, attention(qk_norm="shared"), MLP_NORM, mlp()),
    defaults(QWEN2.defaults, head_dim=128),
    (InGguf("qwen3", ranking=QWEN3_RANKING), _MLC, InRtpLlm("qwen_3", keys=UNSCALED)),
    biases=ATTENTION_BIAS,
    derive=windows_from,
)

FAMILIES = [QWEN3]
