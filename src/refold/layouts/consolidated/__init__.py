"""`meta` and `mistral`: params.json beside consolidated weights."""
