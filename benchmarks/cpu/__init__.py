"""The CPU back end's speed, beside PyTorch and ONNX Runtime."""
