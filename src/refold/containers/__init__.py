"""File formats. A container knows where bytes lie, and nothing of what a model is."""
