"""Phi 1 to 2: a parallel block with biases and partial rotary."""

from refold.families.common import mlc
from refold.families.common.defaults import defaults
from refold.families.common.gguf import FUSED_QKV, HEADS_FILL_HIDDEN, InGguf
from refold.families.common.hf import ATTENTION, InHf
from refold.model.family import Family
from refold.model.mapping.table import Table, join
from refold.model.parts.attention import attention
from refold.model.parts.decoder import PARALLEL, decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS

_ROWS = {
    "model.layers.{layer}.self_attn.dense": "o",
    "model.layers.{layer}.self_attn.q_layernorm": "q_norm",
    "model.layers.{layer}.self_attn.k_layernorm": "k_norm",
    "model.layers.{layer}.mlp.fc1": "up",
    "model.layers.{layer}.mlp.fc2": "down",
    "model.final_layernorm": "final_norm",
}
MSFT_ROWS: Table = {  # the names of Microsoft's own code, less the embedding's
    "transformer.h.{layer}.ln": "attn_norm",
    "transformer.h.{layer}.mixer.Wqkv": join("q k v"),
    "transformer.h.{layer}.mixer.out_proj": "o",
    "transformer.h.{layer}.mlp.fc1": "up",
    "transformer.h.{layer}.mlp.fc2": "down",
    "lm_head.ln": "final_norm",
    "lm_head.linear": "head",
}
MLC = mlc.InMlc(
    "phi",
    {"transformer.embd": "embed", **MSFT_ROWS},
    mlc.keys("num_key_value_heads layer_norm_eps partial_rotary_factor") | {**mlc.BASE},
    head="stored",
)
_SIZES = defaults(without="rms_norm_eps", vocab=51200, hidden=2048, ff=8192, layers=24)

PHI = Family(
    "phi",
    "PhiForCausalLM",
    decoder(ATTN_NORM, attention(qk_norm="shared"), mlp(gated=False), PARALLEL, norms=LAYER_NORMS),
    defaults(_SIZES, hidden_act="gelu_new", layer_norm_eps=1e-5, partial_rotary_factor=0.5),
    (
        InHf(_ROWS, older=({ATTENTION + "query_key_value": join("q k v", per="group")},)),
        InGguf(
            "phi2",
            lacks="q_norm k_norm",
            older=(FUSED_QKV,),
            head="required",
            limits=(HEADS_FILL_HIDDEN,),
            pre_tokenizer="phi-2",
        ),
        MLC,
    ),
    biases={"attn_norm q k v q_norm k_norm o up down final_norm head": True},
    optional={"q_norm k_norm": "qk_layernorm"},
)

FAMILIES = [PHI]
