"""`peft`: adapters as PEFT saves them."""
