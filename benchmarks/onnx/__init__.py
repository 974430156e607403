"""Sweeps of the ONNX front end: the standard's node cases, exported and published models, and its speed."""
