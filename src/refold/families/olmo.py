"""The first OLMo: a Llama whose LayerNorms have no weights, and that may clamp q, k and v."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, PAIRS, InGguf
from refold.families.common.hf import ATTENTION_BIAS
from refold.model.config import ABSENT
from refold.model.family import Family
from refold.model.mapping.config_map import computed, real, zero_is
from refold.model.part import Part
from refold.model.parts.attention import attention
from refold.model.parts.decoder import HEAD, decoder
from refold.model.parts.feed_forward import mlp

_NORMS = Part(code={"norm_kind": "layer_norm without weights"})
CLAMP = replace(zero_is(None, real("clip_qkv")), encode=lambda facts: facts["clip_qkv"] or ABSENT)
_KEYS = {"attention.layer_norm_epsilon": computed(1e-5, float), "attention.clamp_kqv": CLAMP}

OLMO = Family(
    "olmo",
    "OlmoForCausalLM",
    decoder(attention(), mlp(), norms=_NORMS, head=HEAD),
    defaults(without="rms_norm_eps", vocab=50304, clip_qkv=None),
    (InGguf("olmo", PAIRS, _KEYS, limits=(HEADS_FILL_HIDDEN,), pre_tokenizer="olmo"),),
    biases=ATTENTION_BIAS,
)

FAMILIES = [OLMO]
