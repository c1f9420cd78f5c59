"""GLM-4.5V's language model: GLM-4.5, with rotary sections."""

from dataclasses import replace

from refold.families import glm4v
from refold.families.common.defaults import defaults
from refold.families.common.multimodal import Alone
from refold.families.glm4_moe import GGUF, GLM4_MOE

_KEYS = {**GGUF.keys, **glm4v.SECTIONS}
_GGUF = replace(GGUF, name="glm4moe", keys=_KEYS, claims=glm4v.GGUF.claims)

GLM4V_MOE = replace(
    GLM4_MOE,
    name="glm4v_moe_text",
    architecture="Glm4vMoeTextModel",
    defaults=defaults(GLM4_MOE.defaults, vocab=151424, context=65536)
    | {"attention_bias": True, "num_nextn_predict_layers": 0},
    spellings=(_GGUF, Alone(GLM4_MOE)),
    derive=glm4v.GLM4V.derive,
)

FAMILIES = [GLM4V_MOE]
