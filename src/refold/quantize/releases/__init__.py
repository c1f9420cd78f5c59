"""Quantized releases: tensors that a config's `quantization_config` says how to read."""
