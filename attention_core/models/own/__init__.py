"""Models that users bring: a PyTorch module, an ONNX file, or any Python function."""
