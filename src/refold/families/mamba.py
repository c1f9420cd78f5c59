"""Mamba, Falcon Mamba and Mamba2: nothing but state spaces."""

from dataclasses import replace

from refold.families.common import mamba
from refold.families.common.defaults import defaults
from refold.families.common.hf import InHf
from refold.mapping.config_map import computed, written
from refold.model.family import Family
from refold.model.parts import mamba as parts
from refold.model.parts.decoder import decoder
from refold.model.parts.norms import ATTN_NORM

_NORMED, _EPSILON = "ssm.dt_b_c_rms", "mixer_rms_eps"
_KEYS = {"context_length": written(2**20), "attention.value_length": None}
_KEYS |= {"feed_forward_length": written(0), "attention.head_count": written(0)}
_GGUF = replace(mamba.GGUF, keys={**mamba.GGUF.keys, **_KEYS}, claims=lambda k: not k.get(_NORMED))
_DEFAULTS = defaults({"hidden_act": "silu", "rms_norm_eps": 1e-5})
_RENAMED = {**mamba.RENAMED, "state_size": parts.STATE}
_HF = InHf(mamba.backbone(mamba.MIXER), older=({"backbone.embedding": "embed"},))

MAMBA = Family(
    "mamba",
    "MambaForCausalLM",
    decoder(ATTN_NORM, parts.MAMBA),
    defaults(_DEFAULTS, vocab=50280, hidden=768, layers=32, tied=True, **mamba.DEFAULTS),
    (_HF, _GGUF),
    biases=mamba.biases("use_bias"),
    renamed={**_RENAMED, "intermediate_size": parts.INNER, "time_step_rank": parts.RANK},
)
_FALCON_GGUF = replace(
    _GGUF,
    keys={**_GGUF.keys, _NORMED: computed(True, bool)},
    implied={_EPSILON: lambda facts: facts["rms_norm_eps"]},
    tolerated=(_EPSILON,),
    claims=lambda keys: bool(keys.get(_NORMED)),
)
FALCON_MAMBA = replace(
    MAMBA,
    name="falcon_mamba",
    architecture="FalconMambaForCausalLM",
    defaults={**MAMBA.defaults, _EPSILON: 1e-6},  # of norms without weights, on the step, B and C
    spellings=(_HF, _FALCON_GGUF),
)
_GGUF_2 = replace(
    mamba.GGUF_2,
    # Build 9222 takes the number of Mamba heads from this key, though its converter writes 0.
    keys={**mamba.GGUF_2.keys, **_KEYS, "attention.head_count": written(lambda f: f[parts.HEADS])},
    limits=(*mamba.GGUF_2.limits, mamba.TWICE_AS_WIDE),
)
MAMBA2 = Family(
    "mamba2",
    "Mamba2ForCausalLM",
    decoder(ATTN_NORM, parts.MAMBA2),
    defaults(_DEFAULTS, vocab=32768, hidden=4096, layers=64, tied=False, **mamba.DEFAULTS_2)
    | {parts.STATE: 128, parts.HEAD_SIZE: 64, parts.GROUPS: 8},
    (replace(_HF, rows=mamba.backbone(mamba.MIXER_2)), _GGUF_2),
    biases=mamba.biases_2("use_bias"),
    renamed=_RENAMED
    | {"num_heads": parts.HEADS, "head_dim": parts.HEAD_SIZE, "n_groups": parts.GROUPS},
)

FAMILIES = [MAMBA, FALCON_MAMBA, MAMBA2]
