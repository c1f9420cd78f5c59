"""Arcee's AFM: a Llama whose MLP has a squared ReLU and no gate."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import PAIRS, InGguf
from refold.families.common.hf import LLAMA_BIASES
from refold.model.family import Family
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

ARCEE = Family(
    "arcee",
    "ArceeForCausalLM",
    decoder(ATTN_NORM, attention(), MLP_NORM, mlp(gated=False)),
    defaults(hidden=2560, ff=18432, head_dim=None, context=4096)
    | {"hidden_act": "relu2", "rms_norm_eps": 1e-5},
    (InGguf("arcee", PAIRS, rope_factors=("llama3",)),),
    biases=LLAMA_BIASES,
)

FAMILIES = [ARCEE]
