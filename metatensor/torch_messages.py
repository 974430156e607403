"""The messages by which this package recognises errors of PyTorch's, which has no exception classes for them.

Any release may reword one, so no other module spells them, and `tests/test_torch_messages.py` provokes each.
This module does not import PyTorch.
"""

from __future__ import annotations

import re
from enum import Enum


class Message(Enum):
    """One kind of error, with a regular expression for each of its wordings."""

    NEEDS_GPU = (
        r"compiled with(out)? CUDA",
        r"requires CUDA support",
        r"ATen_cuda",
        r"from the 'CUDA' backend",
        r"No CUDA GPUs",
        r"access accelerator",
        r"instantiate dummy base class",
        r"module 'torch\._C' has no attribute",
        r"CUDA_HOME",
        r"you have a CUDA build",
        r"GPUs, none are available",
    )
    # As PyTorch, Triton, CuPy, Numba, NVML and the dynamic loader put it.
    NEEDS_DRIVER = (
        r"active drivers?\b|(NVIDIA|CUDA) driver|cudaError(InsufficientDriver|NoDevice)|CUDA_ERROR_NO_DEVICE",
        r"no CUDA-capable device|NVML Shared Library|Driver Not Loaded|\blib(cuda|cudart|nvidia-ml)\.so|'nvidia-smi'",
    )
    MOVES_REAL_TENSOR_TO_GPU = (r"not linked with support for",)
    READS_MEMORY = (r"its data is not allocated yet",)
    NEEDS_PLAIN_SIZES = (r"with symbolic sizes", r"\bSym(Int|Float|Bool)(ArrayRef)?\b|is_heap_allocated|concrete int")
    # The message shows a shape, and so pins its sizes, although the error does not depend on them.
    PRINTS_SIZES = (r"modified by an inplace operation", r"but got input of size")
    # Autograd tells the tensor only by its shape, its maker and its count of writes.
    SAVED_TENSOR_WAS_WRITTEN = (
        r"inplace operation.*?\[[\w.]+ \[(?P<shape>[\d, ]*)\]\](?:.*? of (?P<maker>[A-Za-z]+?)(?:Backward\d*)?,)?"
        r".*?version (?P<writes>\d+).*?version (?P<expected>\d+)",
    )
    # A subclass of Tensor was called as a constructor, as for `causal_lower_right`, and got a fake tensor back.
    CONSTRUCTOR_GOT_FAKE_TENSOR = (r"python object of type FakeTensor",)
    # Also from constructors such as `torch.FloatTensor`, given a list of fake tensors.
    ITERATES_OVER_SCALAR = (r"0-d tensor",)
    SCHEMA_REFUSES_CALL = (r"Declaration:",)
    SCHEMA_REFUSES_TYPE = (r"Expected a value of type",)

    def search(self, error: BaseException) -> re.Match[str] | None:
        """Find one of the wordings in an error's message."""
        return re.search("|".join(self.value), str(error), re.DOTALL)
