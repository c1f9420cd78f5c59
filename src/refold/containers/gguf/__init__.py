"""The GGUF format: typed metadata, then tensors, in one file or a numbered set."""
