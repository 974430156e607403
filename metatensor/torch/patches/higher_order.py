"""Operators that take functions as arguments.

They are replaced above autograd, whose rules for them would trace those functions with PyTorch's own fake tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...runtime.errors import UnsupportedOpError
from ...runtime.patching import Patch
from ...torch_private import CALL_HIGHER_ORDER, WRAPS_TRITON, HigherOrderOperator
from ..kernels.stand_ins.triton import record_launch
from .control_flow import cond, while_loop
from .flex_attention import flex_attention


def _sharded_draw(start: int, end: int, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Just draw. DTensor would move a GPU's generator to this rank's share, which changes no layout."""
    return draw(*args, **kwargs)


_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "cond": cond,
    "while_loop": while_loop,
    "flex_attention": flex_attention,
    "run_dtensor_rng_op": _sharded_draw,
    # What `torch.library.wrap_triton` leaves in an exported graph.
    "triton_kernel_wrapper_mutation": record_launch,
}
# `torch.func` passes an `autograd.Function` through its transforms as this operator.
_PASSED_ON = "custom_function_call"


def _call(original: Callable[..., Any], operator: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> Any:
    name = operator.name()
    if name == _PASSED_ON:
        return original(operator, *args, **kwargs)
    if name not in _IMPLEMENTATIONS:
        raise UnsupportedOpError(f"{name} takes functions as arguments, which is not modelled")
    return _IMPLEMENTATIONS[name](*args, **kwargs)


PATCHES = [Patch(*CALL_HIGHER_ORDER, _call), Patch(*WRAPS_TRITON, lambda original: False)]
