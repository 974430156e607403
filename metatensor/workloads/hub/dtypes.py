"""The dtypes in which `from_pretrained` builds a model's weights, in transformers and in diffusers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from ... import transformers_private
from ...core.dtypes import as_dtype
from ...hardware.cards import current_card
from ...hardware.servers import VLLM, served_dtype
from ..model import TargetError


def float_dtype(name: object, origin: str) -> torch.dtype:
    """The dtype of that name, if a model can be built in it."""
    dtype: torch.dtype = getattr(torch, as_dtype(str(name).removeprefix("torch.")))
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise TargetError(f"a model cannot be built in {dtype}, which {origin} names; --quantize gives smaller weights")
    return dtype


def as_served(dtype: torch.dtype, assumptions: list[str]) -> tuple[torch.dtype, list[str]]:
    """The dtype in which a server loads a checkpoint of `dtype`, and what was assumed for it."""
    saved = str(dtype).removeprefix("torch.")
    served = served_dtype(saved, current_card())
    if served == saved:
        return dtype, assumptions
    return getattr(torch, served), [f"{VLLM} serves this {saved} model in {served}; --dtype changes it."]


def convert_as_loaded(model: Any, dtype: torch.dtype) -> list[str]:
    """Give each saved tensor the dtype that it has after `from_pretrained(dtype=dtype)`, and say what stays in float32.

    The model was built with `dtype` as the default. Of tied weights, the first name decides.
    """
    is_diffusers = hasattr(model, "register_to_config")
    patterns = _float32_patterns(model, dtype, is_diffusers) if dtype.itemsize == 2 else {}
    kept, seen = set(), set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not torch.is_tensor(tensor) or not tensor.is_floating_point() or tensor.itemsize < 2 or id(tensor) in seen:
            continue
        seen.add(id(tensor))
        parts = [part for part, pattern in patterns.items() if re.search(pattern, name)]
        kept.update(parts)
        # Only transformers respects a dtype that a layer has chosen for itself.
        loaded = torch.float32 if parts else dtype if is_diffusers else tensor.dtype
        if loaded != tensor.dtype:
            tensor.data = tensor.data.to(loaded)
    return [f"These stay in float32, as in from_pretrained: {', '.join(sorted(kept))}."] if kept else []


def _float32_patterns(model: Any, dtype: torch.dtype, is_diffusers: bool) -> dict[str, str]:
    """The parts of a model that stay in float32, each with a regular expression for the names of its weights."""
    parts = list(getattr(model, transformers_private.STRICT_FLOAT32_MODULES, None) or ())
    # transformers 4.50 and 5.0, which has a `dtype_plan`, treat bfloat16 as they do float16.
    if is_diffusers or dtype == torch.float16 or transformers_private.is_before(4, 51) or hasattr(model, "dtype_plan"):
        parts += getattr(model, transformers_private.FLOAT32_MODULES, None) or ()
    return {part: rf"(^|\.){re.escape(part)}(\.|$)" if is_diffusers else part.replace("*", ".*") for part in parts}


def build_diffusers_model(model_class: Any, settings: Mapping[str, Any], dtype: torch.dtype, **options: Any) -> Any:
    """Call `from_config` with `dtype` as the default, as `from_pretrained` does."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return model_class.from_config(settings, **options).eval()
    finally:
        torch.set_default_dtype(usual)
