"""Converting between ONNX graphs and trainable networks."""
