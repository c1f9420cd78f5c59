"""The rows and arguments that megatron-core's models share."""

from refold.spellings.megatron.cuts import NORM_ACROSS_HEADS
from refold.spellings.megatron.hybrid import main_pattern
from refold.spellings.megatron.keys import (
    LAYER_CYCLE,
    POSITIONS,
    TWO_BASES,
    TWO_STACKS,
    WINDOWS,
    activation,
    has,
    layers,
    number,
    scaled,
    switch,
    unheld,
    usual,
)
from refold.spellings.megatron.part_keys import INDEXER_SIZES, LATENT_ROTARY
from refold.spellings.megatron.rows import (
    DECODER,
    EXPERTS,
    INDEXER,
    MAMBA,
    MTP,
    SLIME_INDEXER,
    own_module,
)
from refold.spellings.megatron.specs import HYBRID_MODEL

__all__ = [
    "DECODER",
    "EXPERTS",
    "HYBRID_MODEL",
    "INDEXER",
    "INDEXER_SIZES",
    "LATENT_ROTARY",
    "LAYER_CYCLE",
    "MAMBA",
    "MTP",
    "NORM_ACROSS_HEADS",
    "POSITIONS",
    "SLIME_INDEXER",
    "TWO_BASES",
    "TWO_STACKS",
    "WINDOWS",
    "activation",
    "has",
    "layers",
    "main_pattern",
    "number",
    "own_module",
    "scaled",
    "switch",
    "unheld",
    "usual",
]
