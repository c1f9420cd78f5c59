"""The language models of GLM-4V and GLM-OCR: GLM's own, with rotary sections."""

from dataclasses import replace

from refold.families import glm4_moe
from refold.families.common.defaults import defaults
from refold.families.common.gguf import FUSED_GATE_UP, InGguf
from refold.families.common.gguf_keys import rope_sections
from refold.families.common.hf import in_hf
from refold.families.common.multimodal import Alone, with_sections
from refold.families.glm4 import GLM4
from refold.mapping.table import order
from refold.model.part import Part
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, ATTN_OUT_NORM, MLP_NORM, MLP_OUT_NORM
from refold.model.parts.positions import ROTARY
from refold.model.parts.vision import attention_with_axes

_SECTIONS = {"rope.dimension_sections": rope_sections(interleaved=False)}
_SPANS = {  # only the first span of a head rotates
    "span": lambda facts: round(1 / facts["partial_rotary_factor"]),
    "freq": lambda facts: int(facts["head_dim"] * facts["partial_rotary_factor"]) // 2,
}
_ATTENTION = attention_with_axes("span freq half", _SPANS, ROTARY)
# With sections, llama.cpp rotates pairs that lie apart.
_APART = {f"blk.{{layer}}.attn_{r}": replace(order(r, "half freq"), within="span") for r in "qk"}
_GGUF = InGguf(
    "glm4",
    {**FUSED_GATE_UP, **_APART},
    _SECTIONS,
    pre_tokenizer="glm4",
    claims=lambda keys: _SECTIONS.keys() <= keys.keys(),
)
_LAYER = (ATTN_NORM, _ATTENTION, Part(code={"rope_interleave": True}), ATTN_OUT_NORM, MLP_NORM)

GLM4V = replace(
    GLM4,
    name="glm4v_text",
    architecture="Glm4vTextModel",
    tower=decoder(_LAYER, mlp(), MLP_OUT_NORM),
    defaults=defaults(vocab=151552, ff=13696, layers=40, kv_heads=2, context=32768)
    | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0, "attention_bias": True},
    spellings=(in_hf(GLM4), _GGUF, Alone(GLM4)),
    derive=lambda facts: with_sections(facts, 8, 12, 12),
)
GLM_OCR = replace(
    GLM4V,
    name="glm_ocr_text",
    architecture="GlmOcrTextModel",
    defaults=defaults(GLM4V.defaults, vocab=59392, hidden=1024, ff=4096, layers=16, heads=16)
    | defaults({}, kv_heads=8, context=131072, attention_bias=False),
    spellings=(in_hf(GLM4), _GGUF.for_kin(), Alone(GLM4)),
)
GLM4V_MOE = replace(
    glm4_moe.GLM4_MOE,
    name="glm4v_moe_text",
    architecture="Glm4vMoeTextModel",
    defaults=defaults(glm4_moe.GLM4_MOE.defaults, vocab=151424, context=65536)
    | {"attention_bias": True, "num_nextn_predict_layers": 0},
    spellings=(
        replace(glm4_moe.GGUF, keys={**glm4_moe.GGUF.keys, **_SECTIONS}, claims=_GGUF.claims),
        Alone(glm4_moe.GLM4_MOE),
    ),
    derive=GLM4V.derive,
)

FAMILIES = [GLM4V, GLM_OCR, GLM4V_MOE]  # the last is a "glm4moe" in GGUF
