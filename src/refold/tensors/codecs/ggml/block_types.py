"""The table of ggml's block types."""

from typing import NamedTuple


class BlockType(NamedTuple):
    id: int
    values: int  # in a block
    size: int  # of a block, in bytes
    error: float  # as `Codec.error`


# Each error is about 1.3 times the worst that ggml's encoder gives on a matrix of SmolLM2, and less
# where that would near 1, the error of zeros. Q8_1 and Q8_K are for activations: we only copy them.
BLOCK_TYPES = {
    "Q4_0": BlockType(2, 32, 18, error=0.14),
    "Q4_1": BlockType(3, 32, 20, error=0.12),
    "Q5_0": BlockType(6, 32, 22, error=0.07),
    "Q5_1": BlockType(7, 32, 24, error=0.06),
    "Q8_0": BlockType(8, 32, 34, error=0.009),
    "Q8_1": BlockType(9, 32, 36, error=0.009),
    "Q2_K": BlockType(10, 256, 84, error=0.44),
    "Q3_K": BlockType(11, 256, 110, error=0.23),
    "Q4_K": BlockType(12, 256, 144, error=0.11),
    "Q5_K": BlockType(13, 256, 176, error=0.055),
    "Q6_K": BlockType(14, 256, 210, error=0.028),
    "Q8_K": BlockType(15, 256, 292, error=0.015),
    "IQ2_XXS": BlockType(16, 256, 66, error=0.52),
    "IQ2_XS": BlockType(17, 256, 74, error=0.45),
    "IQ3_XXS": BlockType(18, 256, 98, error=0.32),
    "IQ1_S": BlockType(19, 256, 50, error=0.7),
    "IQ4_NL": BlockType(20, 32, 18, error=0.12),
    "IQ3_S": BlockType(21, 256, 110, error=0.26),
    "IQ2_S": BlockType(22, 256, 82, error=0.42),
    "IQ4_XS": BlockType(23, 256, 136, error=0.12),
    "IQ1_M": BlockType(29, 256, 56, error=0.65),
    "TQ1_0": BlockType(34, 256, 54, error=0.95),
    "TQ2_0": BlockType(35, 256, 66, error=0.95),
    "MXFP4": BlockType(39, 32, 17, error=0.2),
    "NVFP4": BlockType(40, 64, 36, error=0.14),
    "Q1_0": BlockType(41, 128, 18, error=0.85),
    "Q2_0": BlockType(42, 64, 18, error=0.9),
    "F8_E4M3": BlockType(43, 1, 1, error=0.0625),
}
