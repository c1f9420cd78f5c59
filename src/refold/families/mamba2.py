"""Mamba2: state spaces with heads."""

from dataclasses import replace

from refold.families.common import mamba
from refold.families.common.defaults import defaults
from refold.families.mamba import DEFAULTS, HF, KEYS, RENAMED
from refold.model.family import Family
from refold.model.mapping.config_map import written
from refold.model.parts import mamba as parts
from refold.model.parts.decoder import decoder
from refold.model.parts.norms import ATTN_NORM

_GGUF = replace(
    mamba.GGUF_2,
    # Build 9222 takes the number of Mamba heads from this key, though its converter writes 0.
    keys={**mamba.GGUF_2.keys, **KEYS, "attention.head_count": written(lambda f: f[parts.HEADS])},
    limits=(*mamba.GGUF_2.limits, mamba.TWICE_AS_WIDE),
)

MAMBA2 = Family(
    "mamba2",
    "Mamba2ForCausalLM",
    decoder(ATTN_NORM, parts.MAMBA2),
    defaults(DEFAULTS, vocab=32768, hidden=4096, layers=64, tied=False, **mamba.DEFAULTS_2)
    | {parts.STATE: 128, parts.HEAD_SIZE: 64, parts.GROUPS: 8},
    (replace(HF, rows=mamba.backbone(mamba.MIXER_2)), _GGUF),
    biases=mamba.biases_2("use_bias"),
    renamed=RENAMED
    | {"num_heads": parts.HEADS, "head_dim": parts.HEAD_SIZE, "n_groups": parts.GROUPS},
)

FAMILIES = [MAMBA2]
