"""Seed-OSS: a Llama with biases on q, k and v."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import MLP_NORM_AFTER_ATTENTION, InGguf
from refold.families.llama import TOWER
from refold.model.family import Family

SEED_OSS = Family(
    "seed_oss",
    "SeedOssForCausalLM",
    TOWER,
    defaults(vocab=155136, ff=27648, layers=64, heads=80, kv_heads=8, head_dim=128, context=524288)
    | {"attention_bias": True},
    (InGguf("seed_oss", MLP_NORM_AFTER_ATTENTION),),
    biases={"q k v": "attention_bias", "o": "attention_out_bias", "gate up down": "mlp_bias"},
)

FAMILIES = [SEED_OSS]
