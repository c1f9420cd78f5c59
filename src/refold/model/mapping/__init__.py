"""How stored tensors and config keys are made of roles and facts."""
