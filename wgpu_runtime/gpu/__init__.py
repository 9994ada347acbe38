"""Adapters, buffers, shaders and the queue: the only package that imports wgpu."""
