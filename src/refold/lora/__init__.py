"""LoRA updates: naming, fusing and merging them."""
