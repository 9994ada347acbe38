"""The ONNX graph: reading, checking and holding it."""
