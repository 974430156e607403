"""Check, size and run models on tensors that hold no data, for all sizes at once."""

from typing import TYPE_CHECKING

from . import api as _api  # noqa: F401 (it tells the lower layers where the rules are)
from . import fft, functional, linalg
from .core.layout import Layout
from .core.registry import rule
from .hardware.cards import gpu
from .runtime import log as _log
from .runtime.errors import DeviceError, DTypeError, FormatError, RunError, ShapeError, SizeError, UnsupportedOpError
from .symbolic import Dim, MetaTensorError, SpecError, UndecidedError, dims
from .symbolic.limits import limits
from .tensor.arithmetic import where
from .tensor.creation import (
    arange,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    logspace,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    randperm,
    zeros,
    zeros_like,
)
from .tensor.creation import tensor as as_tensor
from .tensor.losses import cdist
from .tensor.operators import ops
from .tensor.products import einsum, matmul, outer, tensordot
from .tensor.shaping import (
    broadcast_tensors,
    cat,
    chunk,
    dstack,
    hstack,
    meshgrid,
    split,
    stack,
    tensor_split,
    unbind,
    vstack,
)
from .tensor.specs import spec
from .tensor.tensor import MetaTensor
from .tensor.wrappers import Wrapper

if TYPE_CHECKING:
    from .api.check import Report, check
    from .api.memory import Memory, estimate_memory
    from .api.program import Program, load, trace
    from .api.shapes import Shapes, shapes

__version__ = "0.1.0"

__all__ = [
    "DTypeError",
    "DeviceError",
    "Dim",
    "FormatError",
    "Layout",
    "Memory",
    "MetaTensor",
    "MetaTensorError",
    "Program",
    "Report",
    "RunError",
    "ShapeError",
    "Shapes",
    "SizeError",
    "SpecError",
    "UndecidedError",
    "UnsupportedOpError",
    "Wrapper",
    "arange",
    "as_tensor",
    "broadcast_tensors",
    "cat",
    "cdist",
    "check",
    "chunk",
    "dims",
    "dstack",
    "einsum",
    "empty",
    "empty_like",
    "estimate_memory",
    "eye",
    "fft",
    "full",
    "full_like",
    "functional",
    "gpu",
    "hstack",
    "limits",
    "linalg",
    "linspace",
    "load",
    "logspace",
    "matmul",
    "meshgrid",
    "ones",
    "ones_like",
    "ops",
    "outer",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "rule",
    "shapes",
    "spec",
    "split",
    "stack",
    "tensor_split",
    "tensordot",
    "trace",
    "unbind",
    "vstack",
    "where",
    "zeros",
    "zeros_like",
]

_log.print_if_requested()


def __getattr__(name: str) -> object:
    """Tracing and the analyses load on first use. They would double the time of the import."""
    if name in ("Program", "load", "trace"):
        from .api import program

        return getattr(program, name)
    if name in ("Report", "check"):
        from .api import check as checking

        return getattr(checking, name)
    if name in ("Memory", "estimate_memory"):
        from .api import memory

        return getattr(memory, name)
    if name in ("Shapes", "shapes"):
        from .api import shapes as listing

        return getattr(listing, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
