"""The PyTorch front end."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("metatensor.torch needs PyTorch: pip install torch", name="torch") from error

from .mode import fake_mode
from .tracing import function

__all__ = ["fake_mode", "function"]
