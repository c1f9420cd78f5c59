"""GLM-OCR's language model: GLM-4V's, smaller and without biases."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.hf import in_hf
from refold.families.common.multimodal import Alone
from refold.families.glm4 import GLM4
from refold.families.glm4v import GGUF, GLM4V

GLM_OCR = replace(
    GLM4V,
    name="glm_ocr_text",
    architecture="GlmOcrTextModel",
    defaults=defaults(GLM4V.defaults, vocab=59392, hidden=1024, ff=4096, layers=16, heads=16)
    | defaults({}, kv_heads=8, context=131072, attention_bias=False),
    spellings=(in_hf(GLM4), GGUF.for_kin(), Alone(GLM4)),
)

FAMILIES = [GLM_OCR]
