"""Tensors, their storage, and the pools and plans that place it."""
