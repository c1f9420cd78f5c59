"""Mamba: nothing but state spaces."""

from dataclasses import replace

from refold.families.common import mamba
from refold.families.common.defaults import defaults
from refold.families.common.hf import InHf
from refold.model.family import Family
from refold.model.mapping.config_map import written
from refold.model.parts import mamba as parts
from refold.model.parts.decoder import decoder
from refold.model.parts.norms import ATTN_NORM

NORMED = "ssm.dt_b_c_rms"
KEYS = {"context_length": written(2**20), "attention.value_length": None}
KEYS |= {"feed_forward_length": written(0), "attention.head_count": written(0)}
GGUF = replace(mamba.GGUF, keys={**mamba.GGUF.keys, **KEYS}, claims=lambda k: not k.get(NORMED))
DEFAULTS = defaults({"hidden_act": "silu", "rms_norm_eps": 1e-5})
RENAMED = {**mamba.RENAMED, "state_size": parts.STATE}
HF = InHf(mamba.backbone(mamba.MIXER), older=({"backbone.embedding": "embed"},))

MAMBA = Family(
    "mamba",
    "MambaForCausalLM",
    decoder(ATTN_NORM, parts.MAMBA),
    defaults(DEFAULTS, vocab=50280, hidden=768, layers=32, tied=True, **mamba.DEFAULTS),
    (HF, GGUF),
    biases=mamba.biases("use_bias"),
    renamed={**RENAMED, "intermediate_size": parts.INNER, "time_step_rank": parts.RANK},
)

FAMILIES = [MAMBA]
