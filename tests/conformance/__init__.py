"""Comparison with eager CPU PyTorch, on its own samples and on ours."""
