"""The model in the middle: facts, and unfused roles with named axes."""
