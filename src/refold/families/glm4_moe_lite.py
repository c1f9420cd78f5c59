"""GLM-4.7-Flash: DeepSeek-V3 with a config that lists its dense layers."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.latent import LATENT_BIASES, LATENT_BLOCK, LATENT_MIXTURE, latent_sizes
from refold.families.common.mixtures import LISTED_DENSE, N_ROUTED
from refold.families.deepseek_v3 import DEEPSEEK_V3, PREDICTION
from refold.model.family import Family
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import (
    MLP_KINDS,
    SIGMOID_MIXTURE,
    dense_where_listed,
    mlp_kinds,
)

_KEYS = {**LATENT_MIXTURE.keys, **LISTED_DENSE}

GLM4_MOE_LITE = Family(
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    decoder(LATENT_BLOCK, dense_where_listed(SIGMOID_MIXTURE), prediction=PREDICTION),
    defaults(DEEPSEEK_V3.defaults, without="first_k_dense_replace", vocab=154880, hidden=2048)
    | defaults(latent_sizes(q=768, nope=192, v=256), ff=10240, layers=47, heads=20, kv_heads=20)
    | defaults({MLP_KINDS: None}, context=202752, expert_ff=1536, experts=64, top_k=4)
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5},
    (replace(LATENT_MIXTURE.for_kin(), keys=_KEYS, kept=(MLP_KINDS,)),),
    biases=LATENT_BIASES,
    renamed=N_ROUTED,
    derive=lambda facts: mlp_kinds(facts, 1),
)

FAMILIES = [GLM4_MOE_LITE]
