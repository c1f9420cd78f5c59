"""MLX's types: affine integers, and small floats with a scale for each group."""
