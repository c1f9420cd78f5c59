"""Checkpoints that hold a model under its HF names, in pieces that a trainer's ranks saved."""
