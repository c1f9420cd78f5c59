"""MLC LLM's weight folder."""
