"""Ministral 3: a Mistral with YaRN, whose queries grow with their position."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.llama import GGUF, TOWER
from refold.model.config import ABSENT, lookup
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, real, whole
from refold.model.parts.positions import QUERY_TEMPERATURE

_ALL_DIM, _BETA = "rope_scaling.mscale_all_dim", "rope_scaling.llama_4_scaling_beta"
_YARN = {"rope_type": "yarn", "type": "yarn", "factor": 16.0, "beta_fast": 32.0, "beta_slow": 1.0}
_YARN |= {"original_max_position_embeddings": 16384, "max_position_embeddings": 262144}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_TEMPERATURE = "attention.temperature_scale"
_KEYS = {
    _TEMPERATURE: replace(real(_BETA), encode=lambda f: lookup(f, _BETA) or 0),
    "rope.scaling.original_context_length": whole("rope_scaling.original_max_position_embeddings"),
    "rope.scaling.yarn_log_multiplier": ConfigKey(  # transformers obeys the two only together
        _ALL_DIM,
        float,
        encode=lambda f: (lookup(f, "rope_scaling.mscale") and lookup(f, _ALL_DIM)) or ABSENT,
        decode=lambda value, _: {_ALL_DIM: value, "rope_scaling.mscale": 1.0},
    ),
}

MINISTRAL3 = Family(
    "ministral3",
    "Ministral3ForCausalLM",
    replace(TOWER, layer=(TOWER.layer, QUERY_TEMPERATURE)),
    defaults(vocab=131072, ff=14336, layers=34, kv_heads=8, head_dim=128, context=262144)
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
    (replace(GGUF, name="mistral3", keys=_KEYS, claims=lambda keys: _TEMPERATURE in keys),),
    derive=lambda facts: {"rope_scaling": facts["rope_scaling"] or _YARN},
)

FAMILIES = [MINISTRAL3]
