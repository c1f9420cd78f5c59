"""StarCoder2: Llama's names, with LayerNorm, biases and no gate."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf
from refold.families.common.gguf_limits import needs_biases
from refold.families.common.hf import MLP, InHf
from refold.model.family import Family
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS, MLP_NORM

_BIASED = "q k v o up down"
STARCODER2 = Family(
    "starcoder2",
    "Starcoder2ForCausalLM",
    decoder(ATTN_NORM, attention(), MLP_NORM, mlp(gated=False), norms=LAYER_NORMS),
    defaults(without="rms_norm_eps", vocab=49152, hidden=3072, ff=12288, layers=30, heads=24)
    | defaults({}, kv_heads=2, context=4096, tied=True, sliding_window=None, use_bias=True)
    | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-5},
    (
        InHf({MLP + "c_fc": "up", MLP + "c_proj": "down"}),
        InGguf("starcoder2", biases=_BIASED, limits=(HEADS_FILL_HIDDEN, needs_biases("use_bias"))),
    ),
    biases={"attn_norm mlp_norm final_norm": True, _BIASED: "use_bias"},
    renamed={"norm_epsilon": "layer_norm_eps"},
)

FAMILIES = [STARCODER2]
