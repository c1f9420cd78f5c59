"""GLM-4: four norms, and half of each head rotates, in pairs side by side."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import FUSED_GATE_UP, FUSED_QKV, InGguf
from refold.families.common.hf import LAYER, MLP, InHf
from refold.model.family import Family
from refold.model.mapping.table import join, under
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, ATTN_OUT_NORM, MLP_NORM, MLP_OUT_NORM
from refold.model.parts.positions import INTERLEAVED_PAIRS

ATTENTION = (ATTN_NORM, attention(), INTERLEAVED_PAIRS)
_NORMS = {"post_self_attn_layernorm": "attn_out_norm", "post_mlp_layernorm": "mlp_out_norm"}
HF = InHf({MLP + "gate_up_proj": join("gate up"), **under(LAYER, _NORMS)})
GGUF = InGguf("glm4", FUSED_GATE_UP, older=(FUSED_QKV,), pre_tokenizer="glm4")

GLM4 = Family(
    "glm4",
    "Glm4ForCausalLM",
    decoder(ATTENTION, ATTN_OUT_NORM, MLP_NORM, mlp(), MLP_OUT_NORM),
    defaults(vocab=151552, ff=13696, layers=40, kv_heads=2, head_dim=128, context=131072)
    | {"rms_norm_eps": 1.5625e-07, "partial_rotary_factor": 0.5, "attention_bias": True},
    (HF, replace(GGUF, claims=lambda keys: "rope.dimension_sections" not in keys)),
    biases={"q k v": "attention_bias"},
)

FAMILIES = [GLM4]
