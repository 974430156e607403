"""The NumPy front end: unmodified NumPy code, traced on look-alikes of `ndarray`."""

from . import assembling, creating, fft, linalg, numerics, quantiles, random, reducing, searching, shaping, ufuncs  # noqa: F401
from .graph_builder import function

__all__ = ["function"]
