"""Hugging Face's package `kernels`, which downloads compiled kernels. Those that are modelled need no download."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from ..launches import launch, stand_in_for
from . import flash_attn, flash_attn_3
from .modules import StandIn

_ACTIVATIONS = (
    "silu gelu gelu_new gelu_fast gelu_quick gelu_tanh silu_and_mul mul_and_silu gelu_and_mul gelu_tanh_and_mul"
)


def flash_version(repository: str) -> int | None:
    """The version of FlashAttention that a repository such as `kernels-community/flash-attn3@main` has, if any."""
    name = (
        repository.partition("@")[0].rpartition("/")[2].replace("attention", "attn").replace("_", "").replace("-", "")
    )
    return {"flashattn": 2, "flashattn2": 2, "flashattn3": 3}.get(name.removeprefix("vllm"))


def _activation(out: Tensor, x: Tensor, *_: object) -> Tensor:
    stand_in_for("the hub's activation")
    launch([out], [x])
    return out


def _exports(repository: str) -> Mapping[str, Any]:
    if version := flash_version(repository):
        return flash_attn.EXPORTS if version == 2 else flash_attn_3.EXPORTS
    return dict.fromkeys(_ACTIVATIONS.split(), _activation) if repository.endswith("/activation") else {}


def get_kernel(repo_id: str, *_: object, **__: object) -> ModuleType:
    return StandIn(repo_id, _exports(repo_id))


EXPORTS = {
    "get_kernel": get_kernel,
    "get_locked_kernel": get_kernel,
    "has_kernel": lambda repo_id, *_, **__: bool(_exports(repo_id)),
    # A layer keeps its own `forward` until `kernelize` is called.
    "use_kernel_forward_from_hub": lambda *_, **__: lambda layer: layer,
}
