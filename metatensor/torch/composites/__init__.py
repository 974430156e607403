"""Composite operators whose C++ wants concrete sizes, written again so that sizes stay symbolic.

Each reaches the same operators as eager's composite, so layouts, gradients and memory come out alike.
"""

from . import derivatives, duals, losses, recurrent, shapes, signals  # noqa: F401
