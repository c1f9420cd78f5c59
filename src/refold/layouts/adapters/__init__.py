"""LoRA adapters: their layouts, and merging them into a model."""
