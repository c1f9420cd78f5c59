"""Models that were released with code of their own."""
