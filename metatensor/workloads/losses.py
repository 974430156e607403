"""`--loss`: from its text to `loss(model, *inputs)`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..graph.structure import instances
from ..torch.kernels.fused_loss import DeferredLogits
from .model import TargetError
from .references import read_reference
from .targets import find_callable, required_parameters

Loss = Callable[..., Any]


def find_loss(text: str, target: object, input_count: int) -> Loss:
    """Resolve `--loss`. A name without a file is one of the target's file, or else one of PyTorch's losses."""
    found = _named(text, target)
    function = found.forward if isinstance(found, torch.nn.Module) else found
    required = required_parameters(function)
    is_torchs = function.__module__.startswith("torch.")
    if not is_torchs and (required[:1] == ["model"] or len(required) == input_count + 1):
        return found
    if not 0 < len(required) <= input_count:
        raise TargetError(
            f"the loss {text} takes {', '.join(required) or 'nothing'}; give the model's inputs, and then an --input "
            "for each argument after the first"
        )
    return _on_output(found, len(required) - 1, is_torchs)


def _named(text: str, target: object) -> Loss:
    if ":" in text.partition("(")[0]:
        found: Loss = find_callable(read_reference(text))
        return found
    homes = ["torch.nn.functional", "torch.nn"]
    if isinstance(target, str) and not target.startswith("hf:"):
        homes.insert(0, read_reference(target).source)
    for home in homes:
        present: Loss | None = find_callable(read_reference(f"{home}:{text}"), if_present=True)
        if present is not None:
            return present
    raise TargetError(f"there is no loss {text} in {' or '.join(homes)}")


def _on_output(criterion: Loss, label_count: int, wants_a_tensor: bool) -> Loss:
    """Make a loss that calls `criterion(output, *labels)`, where the labels are the last inputs."""

    def loss(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        accepted = inspect.signature(model.forward).parameters
        named = [name for name in kwargs if name not in accepted or name in ("labels", "target", "targets")]
        labels = [kwargs.pop(name) for name in named[:label_count]]
        split = len(args) - (label_count - len(labels))
        output = model(*args[:split], **kwargs)
        if wants_a_tensor:
            output = next(iter(instances((torch.Tensor, DeferredLogits), output).values()), output)
        return criterion(output, *args[split:], *labels)

    return loss
