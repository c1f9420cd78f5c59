"""Qwen3-VL's language model: Qwen3, with rotary sections for time, height and width."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf, Limit
from refold.families.common.gguf_keys import rope_sections
from refold.families.common.multimodal import Alone, with_sections
from refold.families.qwen3 import QWEN3
from refold.model.mapping.config_map import whole

TAPS = "num_deepstack_layers"  # so many of the first layers add features of the vision tower
KEYS = {"rope.dimension_sections": rope_sections(interleaved=True)}
KEYS |= {"n_deepstack_layers": whole(TAPS, 0)}
DEFAULTS = defaults(vocab=151936, context=128000, rope_theta=5e5) | {TAPS: 0}
TAP_AT_THE_END = Limit(
    lambda facts: facts[TAPS] >= facts["num_hidden_layers"],
    "fails where the last layer takes features of the vision tower, as it does here",
)
NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}

QWEN3_VL = replace(
    QWEN3,
    name="qwen3_vl_text",
    architecture="Qwen3VLTextModel",
    defaults=defaults(DEFAULTS, ff=22016, kv_heads=32, head_dim=128),
    spellings=(InGguf("qwen3vl", {}, KEYS, limits=(TAP_AT_THE_END,)), Alone(QWEN3, NO_WINDOW)),
    derive=lambda facts: with_sections(facts, 24, 20, 20),
)

FAMILIES = [QWEN3_VL]
