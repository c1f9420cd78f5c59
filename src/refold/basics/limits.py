"""Bounds on untrusted input, far above any real model. docs/reference/limits.md lists them."""

HEADER_BYTES = 100 * 2**20  # a safetensors header, a pickle, an index or a config
TENSORS = 2_000_000
DIMENSIONS = 16
NESTING = 64
REPEATED_VALUES = 100_000  # reached again through a pickle's back-references
LAYERS = 10_000
EXPERTS = 100_000
RANKS = 65_536  # files that hold one model between them
