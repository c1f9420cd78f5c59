"""Tokenizers, between the files beside a model and the keys of a GGUF."""
