"""EXAONE 4: norms only after each sublayer. If it has windows, positions are only inside them."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf, Limit
from refold.families.common.gguf_keys import windows
from refold.families.common.hf import OUTPUT_NORMS, InHf
from refold.model.config import Config
from refold.model.family import Family
from refold.model.part import of_kind
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_OUT_NORM, MLP_OUT_NORM
from refold.model.parts.positions import FULL, SLIDING, full_every, rotary_where

_WINDOW, _PATTERN, _DEPTH = "sliding_window", "sliding_window_pattern", "num_hidden_layers"
_WINDOWED_DEPTH = 64  # llama.cpp gives windows to a model of this depth, and to no other
POSITIONS = rotary_where(lambda facts: not facts[_WINDOW] or of_kind(SLIDING)(facts), _PATTERN)


def layer_types(facts: Config) -> Config:
    """The pattern is a period, or is spelled out, as in `LLLG`."""
    pattern = facts.get(_PATTERN) or 4
    period = len(pattern) if isinstance(pattern, str) else pattern
    return {"layer_types": full_every(period if facts[_WINDOW] else 1, facts)}


_BY_DEPTH = Limit(
    lambda facts: bool(facts[_WINDOW]) != (facts[_DEPTH] == _WINDOWED_DEPTH),
    f"has sliding windows if, and only if, there are {_WINDOWED_DEPTH} layers",
)
_GGUF = InGguf("exaone4", rope_factors=("llama3",), limits=(HEADS_FILL_HIDDEN, _BY_DEPTH))
_WITH_WINDOWS = replace(
    _GGUF,
    keys=windows(4, 4096),
    when=lambda facts: facts[_DEPTH] == _WINDOWED_DEPTH,
    claims=lambda keys: keys.get("block_count") == _WINDOWED_DEPTH,
)
_NO_WINDOWS = {_WINDOW: None, "layer_types": lambda facts: [FULL] * facts[_DEPTH]}

EXAONE4 = Family(
    "exaone4",
    "Exaone4ForCausalLM",
    decoder(attention(qk_norm="shared", positions=POSITIONS), ATTN_OUT_NORM, mlp(), MLP_OUT_NORM),
    defaults(vocab=102400, ff=16384, kv_heads=32, rms_norm_eps=1e-5)
    | {_WINDOW: 4096, "layer_types": None},
    (InHf(OUTPUT_NORMS), _WITH_WINDOWS, replace(_GGUF, implied=_NO_WINDOWS)),
    derive=layer_types,
)

FAMILIES = [EXAONE4]
