"""Solar Open: GLM-4.5 with experts in every layer, and no prediction layer."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.mixtures import N_ROUTED, NO_MLP, SIGMOID_ROUTING
from refold.families.glm4_moe import GGUF, GLM4_MOE, PREDICTION
from refold.model.family import Family
from refold.model.mapping.config_map import written
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import SIGMOID_MIXTURE
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

_ALL_SPARSE = {**SIGMOID_ROUTING, **NO_MLP, "leading_dense_block_count": written(0)}

SOLAR_OPEN = Family(
    "solar_open",
    "SolarOpenForCausalLM",
    decoder(ATTN_NORM, attention(), MLP_NORM, SIGMOID_MIXTURE),
    defaults(GLM4_MOE.defaults, without=f"intermediate_size first_k_dense_replace {PREDICTION}")
    | defaults({}, vocab=196608, layers=48, heads=64, head_dim=128, expert_ff=1280)
    | {"rope_theta": 1e6, "partial_rotary_factor": 1.0},
    (replace(GGUF.for_kin(), keys=_ALL_SPARSE),),
    biases=GLM4_MOE.biases,
    renamed=N_ROUTED,
)

FAMILIES = [SOLAR_OPEN]
