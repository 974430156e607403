"""CUDA's autocast for torchvision's compiled operators, whose own kernels for it do not see a modelled GPU."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

import torch

from ... import torch_private
from ..engine.autocast import POLICIES
from ..engine.modelled_device import on_cuda

LIBRARY = "torchvision"


def set_up(undo: ExitStack) -> None:
    """Cast the operands before autograd sees them, until `undo` is closed."""
    library = torch.library.Library(LIBRARY, "IMPL")
    undo.callback(torch_private.destroy_library, library)
    for name in POLICIES:
        namespace, _, stem = name.partition("::")
        if namespace == LIBRARY and hasattr(torch.ops.torchvision, stem):
            kernels = torch_private.kernels_of(getattr(torch.ops.torchvision, stem).default)
            usual = partial(kernels, torch_private.AUTOGRAD_KEY)
            torch_private.register_kernel(library, stem, "AutogradMeta", on_cuda(name, usual))
