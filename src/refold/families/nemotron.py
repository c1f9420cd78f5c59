"""Nemotron and Minitron: LayerNorms that multiply by 1 + w, half rotary, and a squared ReLU."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf
from refold.families.common.hf import LLAMA_BIASES
from refold.model.family import Family
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS, MLP_NORM, NORM_OFFSET

_NORMS = replace(LAYER_NORMS, code={**LAYER_NORMS.code, NORM_OFFSET: 1.0})

NEMOTRON = Family(
    "nemotron",
    "NemotronForCausalLM",
    decoder(ATTN_NORM, attention(), MLP_NORM, mlp(gated=False), norms=_NORMS),
    defaults(without="rms_norm_eps", vocab=256000, hidden=6144, ff=24576, heads=48, context=4096)
    | {"hidden_act": "relu2", "layer_norm_eps": 1e-5, "partial_rotary_factor": 0.5},
    (InGguf("nemotron", biases="q k v o up down", head="required", limits=(HEADS_FILL_HIDDEN,)),),
    biases={**LLAMA_BIASES, "attn_norm mlp_norm final_norm": True},
    renamed={"norm_eps": "layer_norm_eps"},
)

FAMILIES = [NEMOTRON]
