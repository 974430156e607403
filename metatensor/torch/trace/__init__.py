"""Tracing a PyTorch function or module, and `fake_mode`."""
