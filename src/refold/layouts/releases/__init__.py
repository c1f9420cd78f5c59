"""Quantized releases: tensors that a config's `quantization_config` says how to read."""

from refold.layouts.releases.reading import decoded

__all__ = ["decoded"]
