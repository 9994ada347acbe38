"""Tensors over a user's own wgpu buffers."""

__all__: list[str] = []
