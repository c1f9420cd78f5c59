"""Showing that two checkpoints are the same model, or naming the mistake."""
