"""Falcon Mamba: Mamba, with norms that have no weights on the step, B and C."""

from dataclasses import replace

from refold.families.mamba import GGUF, HF, MAMBA, NORMED
from refold.model.mapping.config_map import computed

_EPSILON = "mixer_rms_eps"
_GGUF = replace(
    GGUF,
    name="mamba",
    keys={**GGUF.keys, NORMED: computed(True, bool)},
    implied={_EPSILON: lambda facts: facts["rms_norm_eps"]},
    tolerated=(_EPSILON,),
    claims=lambda keys: bool(keys.get(NORMED)),
)

FALCON_MAMBA = replace(
    MAMBA,
    name="falcon_mamba",
    architecture="FalconMambaForCausalLM",
    defaults={**MAMBA.defaults, _EPSILON: 1e-6},
    spellings=(HF, _GGUF),
)

FAMILIES = [FALCON_MAMBA]
