"""`nemo` and `nemo-canonical`: NeMo 1's adapters."""
