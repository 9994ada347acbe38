"""The array functions, and pictures as tensors."""
