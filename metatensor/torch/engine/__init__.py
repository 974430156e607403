"""The fake tensor, and the way from PyTorch's dispatcher to ours."""
