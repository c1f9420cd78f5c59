"""Jais 2: Llama's names, with LayerNorm, biases, and a squared ReLU with no gate."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf, Limit
from refold.families.common.gguf_limits import needs_biases
from refold.families.common.hf import LLAMA_BIASES
from refold.model.family import Family
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS, MLP_NORM

_UNGROUPED = Limit(
    lambda facts: facts["num_key_value_heads"] != facts["num_attention_heads"],
    "needs a key/value head for each query head, and this model has fewer",
)
_LIMITS = (HEADS_FILL_HIDDEN, _UNGROUPED, needs_biases("attention_bias"), needs_biases("mlp_bias"))

JAIS2 = Family(
    "jais2",
    "Jais2ForCausalLM",
    decoder(ATTN_NORM, attention(), MLP_NORM, mlp(gated=False), norms=LAYER_NORMS),
    defaults(without="rms_norm_eps", vocab=150272, hidden=3328, ff=26624, heads=26, context=8192)
    | {"hidden_act": "relu2", "layer_norm_eps": 1e-5, "attention_bias": True, "mlp_bias": True},
    (InGguf("jais2", biases="q k v o up down", limits=_LIMITS),),
    biases={**LLAMA_BIASES, "attn_norm mlp_norm final_norm": True},
)

FAMILIES = [JAIS2]
