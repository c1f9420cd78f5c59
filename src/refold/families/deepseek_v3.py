"""DeepSeek-V3 and Kimi K2: latent attention, leading dense layers, and a prediction layer."""

from dataclasses import replace

from refold.containers.documents import Document
from refold.families.common.defaults import defaults
from refold.families.common.gguf_keys import SIGMOID, SOFTMAX
from refold.families.common.latent import LATENT_BIASES, LATENT_BLOCK, LATENT_MIXTURE, latent_sizes
from refold.families.common.mixtures import N_ROUTED
from refold.model.family import Family
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import SIGMOID_MIXTURE, dense_first

PREDICTION = ("num_nextn_predict_layers", (LATENT_BLOCK, SIGMOID_MIXTURE))


def gating_of(keys: Document) -> int | None:
    """Return how a file scores experts. llama.cpp knows GLM-4.7-Flash by its sizes."""
    flash = keys.get("block_count") in (47, 48) and keys.get("vocab_size") == 154880
    gating = keys.get("expert_gating_func") or (SIGMOID if flash else SOFTMAX)
    return gating if keys.get("expert_count") else None


DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    decoder(LATENT_BLOCK, dense_first(SIGMOID_MIXTURE), prediction=PREDICTION),
    defaults(vocab=129280, hidden=7168, ff=18432, layers=61, heads=128, kv_heads=128, context=4096)
    | defaults(latent_sizes(q=1536), expert_ff=2048, experts=256, top_k=8, n_shared_experts=1)
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
    | {"first_k_dense_replace": 3, "rope_interleave": True, "num_nextn_predict_layers": 1},
    (replace(LATENT_MIXTURE, name="deepseek2", claims=lambda keys: gating_of(keys) == SIGMOID),),
    biases=LATENT_BIASES,
    renamed=N_ROUTED,
    other_names=("kimi_k2",),
)

FAMILIES = [DEEPSEEK_V3]
