"""BLOOM: ALiBi, a norm on the embedding, and q, k and v fused head by head."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import FUSED_QKV, InGguf
from refold.families.common.hf import InHf
from refold.families.falcon import HF_ROWS
from refold.model.family import Family
from refold.model.mapping.config_map import computed, written
from refold.model.parts.attention import attention
from refold.model.parts.decoder import EMBEDDING, EVEN_HEADS, decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS, MLP_NORM, norm
from refold.model.parts.positions import ALIBI

_LAYER = (ATTN_NORM, attention(positions=ALIBI), EVEN_HEADS, MLP_NORM, mlp(gated=False))
_KEYS = {
    "context_length": written(lambda facts: facts.get("seq_length") or 2048),
    "feed_forward_length": computed(lambda facts: facts["intermediate_size"]),
}

BLOOM = Family(
    "bloom",
    "BloomForCausalLM",
    decoder(_LAYER, norms=LAYER_NORMS, embedding=(EMBEDDING, norm("embed_norm"))),
    defaults({}, vocab=250880, hidden=64, layers=2, heads=8, tied=True, layer_norm_eps=1e-5)
    | {"apply_residual_connection_post_layernorm": False},
    (
        InHf({**HF_ROWS, "transformer.word_embeddings_layernorm": "embed_norm"}),
        InGguf("bloom", {**FUSED_QKV, "token_embd_norm": "embed_norm"}, _KEYS),
    ),
    biases={"embed_norm attn_norm q k v o mlp_norm up down final_norm": True},
    renamed={"n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
    | {"layer_norm_epsilon": "layer_norm_eps"},
    aliases={"n_embed": "hidden_size"},
    derive=lambda f: {"intermediate_size": 4 * f["hidden_size"], "hidden_act": "gelu_pytorch_tanh"},
)

FAMILIES = [BLOOM]
