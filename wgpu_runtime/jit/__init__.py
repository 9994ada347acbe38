"""`compile`: traces a function of tensors into a model."""
