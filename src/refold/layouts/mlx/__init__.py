"""`mlx`: what mlx-lm loads, and its adapters."""
