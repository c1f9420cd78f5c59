"""RTP-LLM's pre-converted checkpoint, and the LoRA tensors of its runtime."""
