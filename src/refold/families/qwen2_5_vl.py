"""Qwen2.5-VL's language model, which computes as Qwen2-VL's."""

from dataclasses import replace

from refold.families.common.multimodal import Alone
from refold.families.qwen2 import QWEN2
from refold.families.qwen2_vl import GGUF, QWEN2_VL

QWEN2_5_VL = replace(
    QWEN2_VL,
    name="qwen2_5_vl_text",
    architecture="Qwen2_5_VLTextModel",
    spellings=(GGUF.for_kin(), Alone(QWEN2)),
)

FAMILIES = [QWEN2_5_VL]
