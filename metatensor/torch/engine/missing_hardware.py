"""Recognising errors that arise only because there is no GPU, no driver, or no memory behind a tensor."""

from __future__ import annotations

import re

from ...symbolic import MetaTensorError, UndecidedError
from ...tracing.blame import error_chain, undecided_because

# Neither PyTorch nor the libraries around it have exception classes for these, so their messages have to tell.
_FROM_PYTORCH = (
    r"compiled with(out)? CUDA|requires CUDA support|ATen_cuda|No CUDA GPUs|access accelerator"
    r"|instantiate dummy base class|module 'torch\._C' has no attribute|CUDA_HOME"
)
# As Triton, CuPy, Numba, NVML and the dynamic loader put it.
_FROM_OTHERS = (
    r"active drivers?\b|(NVIDIA|CUDA) driver|cudaError(InsufficientDriver|NoDevice)|CUDA_ERROR_NO_DEVICE"
    r"|no CUDA-capable device|NVML Shared Library|Driver Not Loaded|\blib(cuda|cudart|nvidia-ml)\.so|'nvidia-smi'"
)
_REASONS = {
    f"{_FROM_PYTORCH}|{_FROM_OTHERS}": "this code needs a real GPU",
    "not linked with support for": "a real tensor cannot move to a modelled GPU; pass it or its module as an argument",
    "its data is not allocated yet": "this code reads a tensor's memory, and a trace has none",
}


def missing_hardware(error: Exception) -> UndecidedError | None:
    """Return the error to report if this one, or one that it was raised in place of, asks for real hardware."""
    for suspect in error_chain(error):
        for pattern, reason in _REASONS.items():
            if not isinstance(suspect, MetaTensorError) and re.search(pattern, str(suspect)):
                return undecided_because(reason, suspect)
    return None
