"""What Megatron calls each part of a model: its tensors, its arguments, and how ranks cut it."""
