"""Mistral Small 4: latent attention with Ministral's growing queries, and a softmax router."""

from dataclasses import replace

from refold.families.common import latent
from refold.families.common.defaults import defaults
from refold.families.common.gguf_keys import SOFTMAX
from refold.families.common.hf import FUSED_EXPERTS, SPLIT_EXPERTS, InHf
from refold.families.common.mixtures import N_ROUTED
from refold.families.deepseek_v3 import DEEPSEEK_V3
from refold.model.config import Config, rope_type
from refold.model.family import Family
from refold.model.mapping.config_map import computed, real, whole
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import dense_first, experts, shared_experts
from refold.model.parts.positions import QUERY_TEMPERATURE

_BETA, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "type": "yarn", "factor": 128.0, "beta_fast": 32.0, "beta_slow": 1.0}
_YARN |= {_ORIGINAL: 8192, "max_position_embeddings": 1048576}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, _BETA: 0.1}
_GGUF = replace(
    latent.LATENT_MIXTURE,
    name="mistral4",
    keys={
        **latent.LATENT_MIXTURE.keys,
        "expert_gating_func": computed(SOFTMAX),
        "attention.temperature_scale": real(f"rope_scaling.{_BETA}", 0.0),
        "attention.temperature_length": whole(f"rope_scaling.{_ORIGINAL}"),
    },
    implied={**latent.ALL_HEADS, "rope_interleave": True},
    limits=(*latent.LATENT_MIXTURE.limits, latent.UNIT_MSCALE),
)


def _saved(config: Config, facts: Config) -> Config:
    """Its class finds the rotary part of a head only if the config has `rope_parameters`."""
    scaling = {_ORIGINAL: facts["max_position_embeddings"], **facts["rope_scaling"]}
    rope = scaling | {"rope_type": rope_type(scaling), "rope_theta": facts["rope_theta"]}
    flat = ("rope_scaling", "rope_theta", "partial_rotary_factor", "head_dim")
    return {k: v for k, v in config.items() if k not in flat} | {"rope_parameters": rope}


MISTRAL4 = Family(
    "mistral4",
    "Mistral4ForCausalLM",
    decoder(latent.LATENT_BLOCK, QUERY_TEMPERATURE, dense_first((experts(), shared_experts()))),
    defaults(DEEPSEEK_V3.defaults, without="num_nextn_predict_layers", vocab=131072, hidden=4096)
    | defaults(latent.latent_sizes(q=1024, kv=256, nope=64), ff=12288, layers=36, context=1048576)
    | defaults({}, heads=32, kv_heads=32, experts=128, top_k=4, first_k_dense_replace=0)
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0},
    (
        InHf({}, {"fused": FUSED_EXPERTS, "split": SPLIT_EXPERTS}, ("fused",), saved=_saved),
        _GGUF,
    ),
    biases=latent.LATENT_BIASES,
    renamed=N_ROUTED,
    derive=lambda facts: {"rope_scaling": facts["rope_scaling"] or _YARN},
)

FAMILIES = [MISTRAL4]
