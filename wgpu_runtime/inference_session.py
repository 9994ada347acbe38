"""ONNX Runtime's interface over a worker."""

__all__: list[str] = []
