"""`from_pretrained` under ZeRO 3, where the model is sharded as it is built and has no tensors on the meta device."""

from __future__ import annotations

import sys

import torch

from .... import transformers_private


def is_sharded(model: torch.nn.Module) -> bool:
    return any(hasattr(weight, "ds_id") for weight in model.parameters())


def load_sharded(model: torch.nn.Module) -> None:
    """Gather one layer at a time, as transformers does to fill it. It would gather all that is left at once."""
    for module in model.modules():
        if weights := list(module.parameters(recurse=False)):
            with sys.modules["deepspeed"].zero.GatheredParameters(weights, modifier_rank=0):
                for weight in weights:
                    setattr(weight, transformers_private.IS_INITIALIZED, True)
