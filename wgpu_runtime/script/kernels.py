"""Users' own compute shaders."""

__all__: list[str] = []
