"""GPT-2: learned positions, LayerNorm, biases everywhere, and matrices stored [inputs, outputs]."""

from refold.families.common.defaults import GPT2_KEYS, defaults
from refold.families.common.gguf import FUSED_QKV, InGguf
from refold.families.common.hf import InHf
from refold.model.family import Family
from refold.model.mapping.table import Table, join, transposed
from refold.model.parts.attention import attention
from refold.model.parts.decoder import EMBEDDING, EVEN_HEADS, POSITIONS, decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS, MLP_NORM

_ROWS: Table = {
    "transformer.wte": "embed",
    "transformer.wpe": "positions",
    "transformer.h.{layer}.ln_1": "attn_norm",
    "transformer.h.{layer}.attn.c_attn": transposed(join("q k v")),
    "transformer.h.{layer}.attn.c_proj": transposed("o"),
    "transformer.h.{layer}.ln_2": "mlp_norm",
    "transformer.h.{layer}.mlp.c_fc": transposed("up"),
    "transformer.h.{layer}.mlp.c_proj": transposed("down"),
    "transformer.ln_f": "final_norm",
}
_LAYER = (ATTN_NORM, attention(positions=()), EVEN_HEADS, MLP_NORM, mlp(gated=False))

GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    decoder(_LAYER, norms=LAYER_NORMS, embedding=(EMBEDDING, POSITIONS)),
    defaults({}, vocab=50257, hidden=768, ff=None, layers=12, heads=12, context=1024, tied=True)
    | {"hidden_act": "gelu_new", "layer_norm_eps": 1e-5, "scale_attn_weights": True}
    | {"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    (InHf(_ROWS), InGguf("gpt2", FUSED_QKV, pre_tokenizer="gpt-2")),
    biases={"attn_norm q k v o mlp_norm up down final_norm": True},
    renamed={**GPT2_KEYS, "n_positions": "max_position_embeddings"}
    | {"activation_function": "hidden_act"},
    derive=lambda f: {"intermediate_size": f["intermediate_size"] or 4 * f["hidden_size"]},
)

FAMILIES = [GPT2]
