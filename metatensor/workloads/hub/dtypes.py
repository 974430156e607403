"""The dtypes in which `from_pretrained` builds a model's weights, in transformers and in diffusers."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch

from ...core.dtypes import as_dtype
from ..model import TargetError


def float_dtype(name: object, origin: str) -> torch.dtype:
    """The dtype of that name, if a model can be built in it."""
    dtype: torch.dtype = getattr(torch, as_dtype(str(name).removeprefix("torch.")))
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise TargetError(f"a model cannot be built in {dtype}, which {origin} names; --quantize gives smaller weights")
    return dtype


def keep_in_float32(model: torch.nn.Module, dtype: torch.dtype, patterns: Mapping[str, str]) -> list[str]:
    """Converts the weights that `from_pretrained` would not load in half precision, and says which.

    `patterns` has a regular expression for each part of the model that stays in float32.
    """
    kept = set()
    converted: dict[int, torch.Tensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items() if patterns and dtype.itemsize == 2 else ():
        matches = [part for part, pattern in patterns.items() if re.search(pattern, name)]
        if not matches or tensor.dtype != dtype:
            continue
        wide = tensor.detach().float()
        if isinstance(tensor, torch.nn.Parameter):
            wide = torch.nn.Parameter(wide, tensor.requires_grad)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, converted.setdefault(id(tensor), wide))
        kept.update(matches)
    return [f"These stay in float32, as in from_pretrained: {', '.join(sorted(kept))}."] if kept else []
