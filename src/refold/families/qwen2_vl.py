"""Qwen2-VL's language model: Qwen2, with rotary sections for time, height and width."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf
from refold.families.common.gguf_keys import rope_sections
from refold.families.common.multimodal import Alone, with_sections
from refold.families.qwen2 import QWEN2
from refold.model.parts.positions import windows_from

_KEYS = {"rope.dimension_sections": rope_sections(interleaved=False)}
GGUF = InGguf("qwen2vl", {}, _KEYS, limits=(HEADS_FILL_HIDDEN,))

QWEN2_VL = replace(
    QWEN2,
    name="qwen2_vl_text",
    architecture="Qwen2VLTextModel",
    defaults=defaults(QWEN2.defaults, vocab=152064, hidden=8192, ff=29568, layers=80, heads=64)
    | defaults({}, kv_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, max_window_layers=80),
    spellings=(GGUF, Alone(QWEN2)),
    derive=lambda facts: windows_from(facts) | with_sections(facts, 16, 24, 24),
)

FAMILIES = [QWEN2_VL]
