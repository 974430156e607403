"""What a trace needs of torchvision, beyond the rules of its compiled operators."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...runtime.patching import Patch, instead
from ..engine.autocast import POLICIES
from ..engine.modelled_device import on_cuda
from ..engine.trace_state import trace_state

LIBRARY = "torchvision"


def set_up(undo: ExitStack) -> None:
    """Apply CUDA's autocast until `undo` is closed. torchvision's own kernels for it do not see a modelled GPU."""
    library = torch.library.Library(LIBRARY, "IMPL")
    undo.callback(torch_private.destroy_library, library)
    for name in POLICIES:
        namespace, _, stem = name.partition("::")
        if namespace == LIBRARY and hasattr(torch.ops.torchvision, stem):
            kernels = torch_private.kernels_of(getattr(torch.ops.torchvision, stem).default)
            usual = partial(kernels, torch_private.AUTOGRAD_KEY)
            torch_private.register_kernel(library, stem, "AutogradMeta", on_cuda(name, usual))


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Move each class's boxes apart, and suppress once. For many boxes, torchvision loops over the classes that occur.

    Doubles keep all of a coordinate's digits at any distance.
    """
    corners = boxes.detach().double()
    distance = 2 * torch.nn.functional.pad(corners.abs().flatten(), (0, 1)).max() + 1
    kept: Tensor = torch.ops.torchvision.nms(
        corners + idxs[:, None] * distance, scores.detach().double(), iou_threshold
    )
    return kept


def _roi_align(
    original: Callable[..., Tensor], input: Tensor, boxes: Any, *args: Any, spatial_scale: Any = None, **options: Any
) -> Tensor:
    """Scale the regions first. A pyramid computes its scales from the sizes, and PyTorch's parser would pin them."""
    if spatial_scale is None:
        return original(input, boxes, *args, **options)
    if isinstance(boxes, Tensor) and boxes.dtype in (torch.float32, torch.float64):
        boxes, spatial_scale = torch.cat([boxes[:, :1], boxes[:, 1:] * spatial_scale], 1), 1.0
    return original(input, boxes, *args, spatial_scale=spatial_scale, **options)


def _unless_dry_run(function: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """A dry run has plain sizes and values, so it needs neither. Other traces must agree, whatever their sizes."""
    return original(*args, **options) if trace_state().machine else function(original, *args, **options)


def patches() -> list[Patch]:
    """Patch the functions where torchvision's own models look them up."""
    wanted = [
        ("torchvision.ops", "batched_nms", instead(_batched_nms)),
        ("torchvision.ops.boxes", "batched_nms", instead(_batched_nms)),
        ("torchvision.ops.poolers", "roi_align", _roi_align),
    ]
    return [
        Patch(sys.modules[module], name, partial(_unless_dry_run, function))
        for module, name, function in wanted
        if hasattr(sys.modules.get(module), name)
    ]
