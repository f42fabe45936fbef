"""Exporting users' models as ONNX policies."""
