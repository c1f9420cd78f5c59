"""The first release of GLM-4, which has two norms."""

from dataclasses import replace

from refold.families.common.gguf import HEADS_FILL_HIDDEN
from refold.families.glm4 import ATTENTION, GGUF, GLM4, HF
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import MLP_NORM

GLM = replace(
    GLM4,
    name="glm",
    architecture="GlmForCausalLM",
    tower=decoder(ATTENTION, MLP_NORM, mlp()),
    spellings=(HF, replace(GGUF, name="chatglm", limits=(HEADS_FILL_HIDDEN,))),
)

FAMILIES = [GLM]
