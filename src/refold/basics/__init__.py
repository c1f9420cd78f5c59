"""Errors, limits, sizes and threads, which every other folder may use."""
