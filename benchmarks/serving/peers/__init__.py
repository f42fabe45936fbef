"""What each peer runs, in its own environment: the same ONNX graph on one thread."""
