"""The loss of a training step for which the user gave none."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from ...graph.structure import instances
from ...symbolic import SpecError
from ...torch_private import uncompiled
from ...tracing.dispatch import current


def default_loss(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The model's own loss. A language model gets its input as labels; any other output is averaged."""
    core = uncompiled(model)
    core = core.get_base_model() if hasattr(core, "get_base_model") else core
    parameters = inspect.signature(core.forward).parameters
    if "use_cache" in parameters:
        kwargs.setdefault("use_cache", False)
    inputs = dict(zip(parameters, args)) | kwargs
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    head = getattr(core, "get_output_embeddings", lambda: None)()
    # A model with a head for each of several codebooks wants labels of another shape.
    lacks_labels = "labels" in parameters and "labels" not in inputs
    if lacks_labels and tokens is not None and not isinstance(head, torch.nn.ModuleList | None):
        kwargs["labels"] = tokens
    output = model(*args, **kwargs)
    return _loss_in(output)


def _loss_in(output: object) -> torch.Tensor:
    """The output named `loss`, or else the sum of those with it in their names, or else the first scalar."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(own, torch.Tensor):
        return own if own.ndim == 0 else own.mean()
    tensors: dict[str, torch.Tensor] = instances(torch.Tensor, output)
    trainable = {path: tensor for path, tensor in tensors.items() if tensor.requires_grad}
    if not trainable:
        raise SpecError("no output of the model depends on a trainable parameter")
    scalars = {
        path: tensor for path, tensor in trainable.items() if all(type(n) is int and n == 1 for n in tensor.shape)
    }
    if not scalars:
        current().memory.assume("The model returns no loss, so the mean square of its output stands in; see --loss.")
        return next(iter(trainable.values())).square().mean()
    # Detection models return a dict of losses, which their training loops add up.
    losses = [tensor for path, tensor in scalars.items() if "loss" in path.lower()]
    return sum(losses[1:], losses[0]) if losses else next(iter(scalars.values()))
