"""Writes a model as ONNX. Layers lower to primitives, and each primitive has one rule here."""
