"""Whole steps around a model: training, decoding and serving, with their optimizers and ranks."""
