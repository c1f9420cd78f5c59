"""One file for each architecture, which lists its families in `FAMILIES`.

A multimodal model is listed in `WRAPPERS`. `scripts/generate` puts both in the catalog's index.
"""
