"""The PyTorch front end."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("metatensor.torch needs PyTorch: pip install torch", name="torch") from error

from ..core.operators import all_operators
from . import composites as _composites  # noqa: F401
from . import patches as _patches  # noqa: F401
from .mode import fake_mode
from .steps import decode_step, train_step
from .tracing import function

all_operators(installed=False)

__all__ = ["decode_step", "fake_mode", "function", "train_step"]
