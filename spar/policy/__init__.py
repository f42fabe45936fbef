"""Policies: reading them from ONNX files, storing them, running them and exporting them."""
