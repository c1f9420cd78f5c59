"""GLM-4.5 to 4.7: DeepSeek-V3's mixture with plain attention."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import MLP_NORM_AFTER_ATTENTION, InGguf
from refold.families.common.mixtures import N_ROUTED, ROUTING_LIMITS, SIGMOID_ROUTING
from refold.model.family import Family
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import SIGMOID_MIXTURE, dense_first
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

_BLOCK = (ATTN_NORM, attention(qk_norm="shared"), MLP_NORM)
PREDICTION = "num_nextn_predict_layers"
GGUF = InGguf(
    "glm4moe",
    MLP_NORM_AFTER_ATTENTION,
    SIGMOID_ROUTING,
    limits=ROUTING_LIMITS,
    predicts=True,
    claims=lambda keys: "rope.dimension_sections" not in keys,
)

GLM4_MOE = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    decoder(
        _BLOCK, dense_first(SIGMOID_MIXTURE), prediction=(PREDICTION, (_BLOCK, SIGMOID_MIXTURE))
    ),
    defaults(vocab=151552, ff=10944, layers=46, heads=96, kv_heads=8, context=131072, top_k=8)
    | defaults({PREDICTION: 1}, expert_ff=1408, experts=128, n_shared_experts=1, rms_norm_eps=1e-5)
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": True}
    | {"first_k_dense_replace": 1, "partial_rotary_factor": 0.5},
    (GGUF,),
    biases={"q k v": "attention_bias"},
    optional={"q_norm k_norm": "use_qk_norm"},
    renamed=N_ROUTED,
)

FAMILIES = [GLM4_MOE]
