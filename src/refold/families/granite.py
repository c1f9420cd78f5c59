"""Granite: a Llama with four multipliers."""

from dataclasses import replace

from refold.families.common import multipliers
from refold.families.common.defaults import defaults
from refold.families.common.hf import LLAMA_BIASES
from refold.families.llama import GGUF, TOWER
from refold.model.family import Family

GRANITE = Family(
    "granite",
    "GraniteForCausalLM",
    TOWER,
    defaults() | multipliers.DEFAULTS,
    (replace(GGUF, name="granite", keys=multipliers.GGUF_KEYS),),
    biases=LLAMA_BIASES,
)

FAMILIES = [GRANITE]
