"""GLM-4: half of each head rotates, in pairs side by side. Later releases have four norms."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import FUSED_GATE_UP, FUSED_QKV, HEADS_FILL_HIDDEN, InGguf
from refold.families.common.hf import LAYER, MLP, InHf
from refold.mapping.table import join, under
from refold.model.family import Family
from refold.model.part import Part
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, ATTN_OUT_NORM, MLP_NORM, MLP_OUT_NORM

_ATTENTION = (ATTN_NORM, attention(), Part(code={"rope_interleave": True}))
_NORMS = {"post_self_attn_layernorm": "attn_out_norm", "post_mlp_layernorm": "mlp_out_norm"}
_HF = InHf({MLP + "gate_up_proj": join("gate up"), **under(LAYER, _NORMS)})
_GGUF = InGguf("glm4", FUSED_GATE_UP, older=(FUSED_QKV,), pre_tokenizer="glm4")

GLM4 = Family(
    "glm4",
    "Glm4ForCausalLM",
    decoder(_ATTENTION, ATTN_OUT_NORM, MLP_NORM, mlp(), MLP_OUT_NORM),
    defaults(vocab=151552, ff=13696, layers=40, kv_heads=2, head_dim=128, context=131072)
    | {"rms_norm_eps": 1.5625e-07, "partial_rotary_factor": 0.5, "attention_bias": True},
    (_HF, replace(_GGUF, claims=lambda keys: "rope.dimension_sections" not in keys)),
    biases={"q k v": "attention_bias"},
)
GLM = replace(
    GLM4,
    name="glm",
    architecture="GlmForCausalLM",
    tower=decoder(_ATTENTION, MLP_NORM, mlp()),
    spellings=(_HF, replace(_GGUF, name="chatglm", limits=(HEADS_FILL_HIDDEN,))),
)

FAMILIES = [GLM4, GLM]
