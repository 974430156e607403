"""Computing real values for a recorded program, and what an executor of your own builds on."""

from typing import TYPE_CHECKING

from .discovery import numpy_executor_class, torch_executor_class
from .protocol import Executor

if TYPE_CHECKING:
    from .numpy.executor import NumpyExecutor
    from .torch import TorchExecutor

__all__ = ["Executor", "NumpyExecutor", "TorchExecutor"]


def __getattr__(name: str) -> type[Executor]:
    """Import an executor's class, and so its library, on first use."""
    if name == "NumpyExecutor":
        return numpy_executor_class()
    if name == "TorchExecutor":
        return torch_executor_class()
    raise AttributeError(name)
