"""BitNet: one more norm inside attention, and one inside the MLP."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import BLOCK, HEADS_FILL_HIDDEN, InGguf
from refold.families.common.hf import ATTENTION, ATTENTION_BIAS, MLP, InHf
from refold.model.family import Family
from refold.model.part import Part, roles
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM, norm
from refold.model.traits import Trait

_INSIDE_MLP = Part(roles(Trait.NORM, mlp_inner_norm="ff"), {"ff": "intermediate_size"})
_HF_ROWS = {ATTENTION + "attn_sub_norm": "attn_inner_norm", MLP + "ffn_sub_norm": "mlp_inner_norm"}
_GGUF = InGguf(
    "bitnet",
    {BLOCK + "attn_sub_norm": "attn_inner_norm", BLOCK + "ffn_sub_norm": "mlp_inner_norm"},
    implied={"hidden_act": "silu"},  # that of the first BitNets, and not of Microsoft's release
    biases="",
    head="tied",
    limits=(HEADS_FILL_HIDDEN,),
)

BITNET = Family(
    "bitnet",
    "BitNetForCausalLM",
    decoder(ATTN_NORM, attention(), norm("attn_inner_norm"), MLP_NORM, mlp(), _INSIDE_MLP),
    defaults(vocab=128256, hidden=2560, ff=6912, layers=30, heads=20, kv_heads=5)
    | {"hidden_act": "relu2", "rms_norm_eps": 1e-5, "rope_theta": 500000.0},
    (InHf(_HF_ROWS), _GGUF),
    biases=ATTENTION_BIAS,
)

FAMILIES = [BITNET]
