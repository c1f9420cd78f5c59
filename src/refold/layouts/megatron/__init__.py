"""Megatron-core checkpoints, as Megatron-LM, NeMo and Megatron-Bridge save them."""
