"""MiniCPM3: latent attention, with multipliers that llama.cpp fixes at the release's values."""

from dataclasses import replace

from refold.families.common import latent
from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf, Limit
from refold.families.common.gguf_keys import Keys
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import computed, whole
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp

_AS_IN_OTHERS = ("rope.dimension_count", "attention.q_lora_rank", "attention.kv_lora_rank")
_KEYS: Keys = {key: latent.LATENT_KEYS[key] for key in _AS_IN_OTHERS} | {
    "attention.head_count_kv": computed(lambda facts: facts["num_attention_heads"]),
    # Keys are read in order, and the size of the rotary part comes later.
    "attention.key_length": replace(
        whole(latent.NOPE, required=True),
        encode=lambda facts: facts[latent.NOPE] + facts[latent.ROPE],
        decode=lambda size, _: {"_key": size},
    ),
    "attention.value_length": whole("v_head_dim"),
}
_IMPLIED = {**latent.ALL_HEADS, latent.NOPE: lambda facts: facts["_key"] - facts[latent.ROPE]}
_LIMITS = (Limit(lambda facts: not facts["q_lora_rank"], "needs a low-rank query"),)
_GGUF = InGguf(
    "minicpm3",
    latent.JOINED_KV,
    _KEYS,
    _IMPLIED,
    biases="",
    limits=_LIMITS,
    rope_factors=("longrope",),
)


def _derived(facts: Config) -> Config:
    hidden, depth = facts["hidden_size"], facts["num_hidden_layers"]
    usual = {"v_head_dim": hidden // facts["num_attention_heads"], "dim_model_base": hidden}
    return {
        key: facts[key] or value for key, value in (usual | {"scale_depth": depth**0.5}).items()
    }


MINICPM3 = Family(
    "minicpm3",
    "MiniCPM3ForCausalLM",
    decoder(latent.LATENT_BLOCK, mlp()),
    defaults(vocab=73448, hidden=2560, ff=6400, layers=62, heads=40, kv_heads=40, context=32768)
    | defaults(latent.latent_sizes(q=768, kv=256, nope=64, rope=32), v_head_dim=None, tied=True)
    | {"rms_norm_eps": 1e-5, "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256},
    (_GGUF,),
    biases={**latent.LATENT_BIASES, "gate up down": "mlp_bias"},
    derive=_derived,
)

FAMILIES = [MINICPM3]
