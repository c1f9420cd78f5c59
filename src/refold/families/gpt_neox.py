"""GPT-NeoX and Pythia: q, k and v fused head by head, partial rotary, often a parallel block."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import FUSED_QKV, InGguf
from refold.families.common.gguf_limits import ANY_GELU, needs_biases
from refold.families.common.hf import InHf
from refold.model.family import Family
from refold.model.mapping.config_map import flag
from refold.model.mapping.table import Table, join
from refold.model.parts.attention import attention
from refold.model.parts.decoder import EVEN_HEADS, decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS, MLP_NORM

_ROWS: Table = {
    "gpt_neox.embed_in": "embed",
    "gpt_neox.layers.{layer}.input_layernorm": "attn_norm",
    "gpt_neox.layers.{layer}.attention.query_key_value": join("q k v", per="group"),
    "gpt_neox.layers.{layer}.attention.dense": "o",
    "gpt_neox.layers.{layer}.post_attention_layernorm": "mlp_norm",
    "gpt_neox.layers.{layer}.mlp.dense_h_to_4h": "up",
    "gpt_neox.layers.{layer}.mlp.dense_4h_to_h": "down",
    "gpt_neox.final_layer_norm": "final_norm",
    "embed_out": "head",
}
_GGUF = InGguf(
    "gptneox",
    FUSED_QKV,
    {"use_parallel_residual": flag("use_parallel_residual")},
    biases="q k v o",
    head="required",
    limits=(ANY_GELU, needs_biases("attention_bias")),
    kept=("hidden_act",),
)

GPT_NEOX = Family(
    "gpt_neox",
    "GPTNeoXForCausalLM",
    decoder(ATTN_NORM, attention(), EVEN_HEADS, MLP_NORM, mlp(gated=False), norms=LAYER_NORMS),
    defaults(without="rms_norm_eps", vocab=50432, hidden=6144, ff=24576, layers=44, heads=64)
    | {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "partial_rotary_factor": 0.25}
    | {"use_parallel_residual": True, "attention_bias": True},
    (InHf(_ROWS, older=({"lm_head": "head"},)), _GGUF),
    biases={"attn_norm mlp_norm up down final_norm": True, "q k v o": "attention_bias"},
    renamed={"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"},
)

FAMILIES = [GPT_NEOX]
