"""Ways to compute a training step's loss in less memory: with a fused head, and with activations on the host."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ...runtime import log
from ...symbolic import SpecError
from ...torch_private import view_base
from ...tracing.dispatch import current
from ...tracing.target import TraceAgain
from ..kernels.fused_loss import FusingHeads, Head, HeadFinder
from ..trace.mode import fake_mode

Loss = Callable[..., Any]


def with_fused_head(loss: Loss) -> Loss:
    """Make `loss(model, *inputs)` compute the head and the cross-entropy in chunks. Its first call finds the head."""
    heads: set[Head] = set()

    def fused(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_traced = current().tape is not None
        if not heads:
            with nullcontext() if is_traced else fake_mode(), HeadFinder() as finder:
                loss(model, *args, **kwargs)
            if not finder.heads:
                reason = "its logits are not those of one linear layer" if finder.has_cross_entropy else "it has none"
                raise SpecError(
                    f"a fused loss needs a linear head that the loss's cross-entropy follows, and {reason}"
                    + ("" if finder.has_cross_entropy else "; --loss cross_entropy takes the last input as labels")
                )
            heads.update(finder.heads)
            if is_traced:
                log.debug(__name__, "restart: the heads are %s", heads)
                raise TraceAgain("the head of the fused loss was found")
        current().memory.assume("The head and its cross-entropy are computed in chunks, as by Liger's fused loss.")
        with FusingHeads(heads):
            return loss(model, *args, **kwargs)

    return fused


def with_offloaded_activations(loss: Loss) -> Loss:
    """Make `loss(model, *inputs)` keep on the host what it saves for the backward pass, but weights and scalars."""

    def offloading(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        tensors = [given for given in (*args, *kwargs.values(), *model.parameters()) if isinstance(given, Tensor)]
        if not any(tensor.is_cuda for tensor in tensors):
            raise SpecError("offloading moves tensors from a GPU to the host, and this model is not on a GPU")
        current().memory.assume("Saved activations wait on the host, and come back one by one in the backward pass.")
        with torch.autograd.graph.saved_tensors_hooks(_to_host, _to_card):
            return loss(model, *args, **kwargs)

    return offloading


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    stays = not tensor.ndim or any(isinstance(whole, torch.nn.Parameter) for whole in (tensor, view_base(tensor)))
    return tensor.detach() if stays else tensor.cpu(), tensor.device


def _to_card(saved: tuple[Tensor, torch.device]) -> Tensor:
    tensor, device = saved
    return tensor.to(device)
