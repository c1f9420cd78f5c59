"""OLMo 3: OLMo 2 with a window in three layers of four, whose positions are never scaled."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN
from refold.families.common.gguf_keys import windows
from refold.families.common.gguf_limits import NEEDS_WINDOW
from refold.families.common.hf import OUTPUT_NORMS, InHf
from refold.families.olmo2 import GGUF, OLMO2
from refold.model.config import Config, with_rope_by_layer_type
from refold.model.parts.positions import full_every

_THETA, _LOCAL = 500000.0, "rope_local_base_freq"


def _saved(config: Config, facts: Config) -> Config:
    """transformers 5 gives the sliding layers its own default, whatever `rope_theta` says."""
    usual = facts[_LOCAL] == _THETA and not facts["rope_local_scaling"]
    return config if usual else with_rope_by_layer_type(config, facts)


_GGUF = replace(GGUF, name="olmo2", keys=windows(4), limits=(HEADS_FILL_HIDDEN, NEEDS_WINDOW))
OLMO3 = replace(
    OLMO2,
    name="olmo3",
    architecture="Olmo3ForCausalLM",
    defaults=defaults(OLMO2.defaults, rope_theta=_THETA, sliding_window=4096, layer_types=None)
    | {_LOCAL: None, "rope_local_scaling": None},
    spellings=(
        InHf(OUTPUT_NORMS, saved=_saved),
        replace(_GGUF, claims=lambda keys: bool(keys.get("attention.sliding_window"))),
    ),
    derive=lambda f: {"layer_types": full_every(4, f), _LOCAL: f[_LOCAL] or f["rope_theta"]},
)

FAMILIES = [OLMO3]
