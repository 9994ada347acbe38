"""Users' own ONNX operators."""

__all__: list[str] = []
