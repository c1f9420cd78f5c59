"""GLM-4V's language model: GLM-4, with rotary sections."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import FUSED_GATE_UP, InGguf
from refold.families.common.gguf_keys import rope_sections
from refold.families.common.hf import in_hf
from refold.families.common.multimodal import Alone, with_sections
from refold.families.glm4 import GLM4
from refold.model.mapping.table import order
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, ATTN_OUT_NORM, MLP_NORM, MLP_OUT_NORM
from refold.model.parts.vision import ATTENTION_IN_SPANS

SECTIONS = {"rope.dimension_sections": rope_sections(interleaved=False)}
# With sections, llama.cpp rotates pairs that lie apart.
_APART = {f"blk.{{layer}}.attn_{r}": replace(order(r, "half freq"), within="span") for r in "qk"}
GGUF = InGguf(
    "glm4",
    {**FUSED_GATE_UP, **_APART},
    SECTIONS,
    pre_tokenizer="glm4",
    claims=lambda keys: SECTIONS.keys() <= keys.keys(),
)

GLM4V = replace(
    GLM4,
    name="glm4v_text",
    architecture="Glm4vTextModel",
    tower=decoder(ATTN_NORM, ATTENTION_IN_SPANS, ATTN_OUT_NORM, MLP_NORM, mlp(), MLP_OUT_NORM),
    defaults=defaults(vocab=151552, ff=13696, layers=40, kv_heads=2, context=32768)
    | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0, "attention_bias": True},
    spellings=(in_hf(GLM4), GGUF, Alone(GLM4)),
    derive=lambda facts: with_sections(facts, 8, 12, 12),
)

FAMILIES = [GLM4V]
