"""The way from PyTorch's dispatcher to ours, which every operator on a fake tensor takes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import is_inference_mode_enabled

from ... import torch_private
from ...core.operators import Operator
from ...core.registry import operator as operator_named
from ...runtime.errors import NotDenseError
from ...runtime.tracebacks import note_if_our_bug
from ...torch_private import OpOverload, backward_task_id
from ...tracing.dispatch import Recorder, current
from .autocast import call_with_autocast
from .custom_operators import custom_operator
from .fake_tensor import ADAPTER, FakeTensor, real_handle, watch_if_borrowed, wrap
from .generators import given_generator, require_generator_for
from .inference_mode import inference_call
from .operators import SPARSE, Route, route_for
from .trace_state import cross_backward, trace_state

_REAL_TYPES = (torch.Tensor, torch.nn.Parameter, torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
# By the overload's `id`, since its own hash is computed in Python.
_routes: dict[int, Route] = {}
_ONLY_OURS = (FakeTensor,)
_LIFT_FRESH = torch.ops.aten.lift_fresh.default


def handle_call(
    mode: Interception | None,
    overload: OpOverload,
    types: tuple[type, ...],
    args: Any = (),
    kwargs: Any = None,
    in_inference_call: bool = False,
) -> Any:
    """Handle one operator, as `__torch_dispatch__` of both the mode and the tensor. This runs for every operator."""
    if types != _ONLY_OURS:
        if FakeTensor not in types and torch_private.in_pytorchs_fake_mode():
            # The model, or DTensor, has entered PyTorch's own FakeTensorMode, which allocates nothing in eager either.
            return overload(*args, **(kwargs or {}))
        if not all(issubclass(kind, FakeTensor) or kind in _REAL_TYPES for kind in types):
            # Another subclass, such as DTensor, goes first and comes back with its inner tensors.
            return NotImplemented
    route = _routes.get(id(overload))
    if route is None:
        route = _routes[id(overload)] = route_for(overload, _custom_operator)
    if is_inference_mode_enabled() and not (in_inference_call or route.is_query):
        with inference_call(route.operator, args):
            return handle_call(mode, overload, types, args, kwargs, in_inference_call=True)
    if route.operator is None:
        assert route.function is not None
        if mode is None or route.is_query:
            return route.function(*args, **(kwargs or {}))
        with mode.resumed():
            return route.function(*args, **(kwargs or {}))
    recorder = current()
    if (backward_task_id() >= 0) is not recorder.in_backward:
        cross_backward(recorder)
    try:
        if route.is_plain:
            return recorder.dispatch(route.operator, args, kwargs, ADAPTER)
        return _call_with_options(route, recorder, args, kwargs)
    except NotDenseError as error:
        # A real sparse tensor has no type of its own, so it shows only now. The traceback would keep tensors alive.
        error.__traceback__ = error.__context__ = None
    except Exception as error:
        note_if_our_bug(error)
        raise
    with nullcontext() if mode is None else mode.resumed():
        return SPARSE.caller(overload)(*args, **(kwargs or {}))


def _call_with_options(route: Route, recorder: Recorder, args: Any, kwargs: Any) -> Any:
    """Dispatch a call to its rule, for a route that is not plain."""
    overload = route.overload
    assert route.operator is not None
    if route.out_names:
        kwargs["out"] = [kwargs.pop(name) for name in route.out_names]
    elif overload is _LIFT_FRESH and type(args[0]) is not FakeTensor:
        literal = wrap(real_handle(args[0], is_literal=True))
        lifted = recorder.dispatch(operator_named("lift_fresh_copy"), (literal,), None, ADAPTER)
        watch_if_borrowed(args[0], lifted)
        return lifted
    elif route.operator.name == "_efficientzerotensor" and not args[0] and kwargs["device"].type == "cpu":
        # The tangent of a Python number, as in `dual * 2`. PyTorch goes on to read it from memory.
        with torch_private.no_python_dispatch():
            return torch.zeros((), dtype=kwargs["dtype"], device="cpu")
    elif route.operator.name == "copy_" and not isinstance(args[1], torch.Tensor):
        # `copy_` takes a Python number too.
        return recorder.dispatch(operator_named("fill_.Scalar"), args[:2], None, ADAPTER)
    elif route.is_autocast and torch.is_autocast_enabled("cuda") and torch.is_inference_mode_enabled():
        # Inference mode skips the autograd keys, at which casts are otherwise made.
        return call_with_autocast(route.operator.name, overload, args, kwargs or {})
    for option in route.settled_by_out:
        kwargs[option] = kwargs.get(option) or getattr(kwargs["out"], option)
    if route.takes_generator and recorder.tape is not None and (generator := _own_generator(args, kwargs)):
        require_generator_for(args, kwargs, generator.device.type)
        with trace_state(recorder).generators.drawing(generator, ADAPTER):
            return recorder.dispatch(route.operator, args, kwargs, ADAPTER)
    result = recorder.dispatch(route.operator, args, kwargs, ADAPTER)
    return None if route.returns_nothing else result


def _own_generator(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> torch.Generator | None:
    """Return the generator that a call was given, unless that is the global one."""
    given = given_generator(args, kwargs)
    if given is None:
        return None
    return None if torch_private.generator_id(given) == torch_private.generator_id(torch.default_generator) else given


class Interception(torch_private.DispatchMode):
    """Sends every operator to the current recorder, factories included."""

    __torch_dispatch__ = handle_call

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Turn the mode on again for the parts of a composite. PyTorch suspends it while it handles a call."""
        torch_private.push_mode(self)
        try:
            yield
        finally:
            torch_private.pop_mode(None)


def _custom_operator(name: str, overload: OpOverload) -> Operator | None:
    return custom_operator(name, overload, ADAPTER, intercepting=lambda: Interception().resumed())


FakeTensor._handle_call = handle_call
