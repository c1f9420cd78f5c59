"""OLMo 2: norms only after each sublayer, and on q and k across all heads."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf
from refold.families.common.hf import ATTENTION_BIAS, OUTPUT_NORMS, InHf
from refold.model.family import Family
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_OUT_NORM, MLP_OUT_NORM

GGUF = InGguf(
    "olmo2",
    head="required",
    limits=(HEADS_FILL_HIDDEN,),
    claims=lambda keys: not keys.get("attention.sliding_window"),  # with one it is OLMo 3
)
OLMO2 = Family(
    "olmo2",
    "Olmo2ForCausalLM",
    decoder(attention(qk_norm="all heads"), ATTN_OUT_NORM, mlp(), MLP_OUT_NORM),
    defaults(vocab=50304, rms_norm_eps=1e-5),
    (InHf(OUTPUT_NORMS), GGUF),
    biases=ATTENTION_BIAS,
)

FAMILIES = [OLMO2]
