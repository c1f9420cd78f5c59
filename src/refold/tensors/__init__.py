"""Tensors as descriptions of where their pieces lie. Nothing here reads until it is asked."""
