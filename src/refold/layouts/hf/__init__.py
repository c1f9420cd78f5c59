"""`hf`: what stock transformers loads."""
