"""ONNX Runtime's Python interface, over a worker."""
