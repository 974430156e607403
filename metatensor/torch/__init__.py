"""The PyTorch front end: real models run on fake tensors, a subclass of `torch.Tensor` without data.

`engine/` takes each operator from PyTorch's dispatcher to ours, `trace/` traces a function, and
`steps/` wraps a model in a step of training or decoding.
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("metatensor.torch needs PyTorch: pip install torch", name="torch") from error

from ..torch_private import require_names

# Before the modules that use those names, so that the error says which has moved.
require_names()

# ruff: noqa: E402
from ..core.registry import all_operators
from ..executors.numpy.executor import NumpyExecutor
from . import composites as _composites  # noqa: F401
from .distributed import collectives as _collectives  # noqa: F401
from .steps.cache_input import kv_cache
from .steps.serving import serve_step
from .steps.steps import decode_step, train_step
from .trace.graph_builder import function
from .trace.mode import fake_mode

# Loaded now, so that the first trace is as fast as later ones.
all_operators(installed=False)
NumpyExecutor().kernel("clone")

__all__ = ["decode_step", "fake_mode", "function", "kv_cache", "serve_step", "train_step"]
