"""The vision tower of Qwen4-Exp, which is Qwen3.5's."""

from dataclasses import replace

from refold.families.qwen3_vision import TOWER_3_5
from refold.spellings import INSIDE, Multimodal, qwen_vision

WRAPPERS = [
    Multimodal(
        name="qwen4_exp",
        architecture="Qwen4ExpForConditionalGeneration",
        releases=("Qwen4-Exp",),
        text="qwen4_exp_text",
        prefixes=INSIDE,
        towers=(replace(TOWER_3_5, name="qwen4_exp_vision", mlx=()),),
        tokens=qwen_vision.TOKENS,
    ),
]
