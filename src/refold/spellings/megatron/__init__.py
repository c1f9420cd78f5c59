"""The rows and arguments that megatron-core's models share."""

from refold.spellings.megatron.cuts import NORM_ACROSS_HEADS
from refold.spellings.megatron.keys import activation, has, layers, scaled, switch, unheld
from refold.spellings.megatron.rows import DECODER, EXPERTS, MTP

__all__ = [
    "DECODER",
    "EXPERTS",
    "MTP",
    "NORM_ACROSS_HEADS",
    "activation",
    "has",
    "layers",
    "scaled",
    "switch",
    "unheld",
]
