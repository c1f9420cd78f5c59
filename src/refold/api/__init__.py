"""The public functions: they check their keywords and hand over."""
