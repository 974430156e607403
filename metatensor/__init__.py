"""Check, size and run models on tensors that hold no data, for all sizes at once."""

from .core.errors import UnsupportedOpError
from .core.operators import rule
from .program.tracer import trace
from .symbolic import Dim, MetaTensorError, UndecidedError, dims

__all__ = ["Dim", "MetaTensorError", "UndecidedError", "UnsupportedOpError", "dims", "rule", "trace"]
