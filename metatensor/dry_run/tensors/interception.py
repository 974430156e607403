"""Deciding for each operator of a script whether it runs for real or on fake tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ... import torch_private
from ...core.operators import Family
from ...core.trees import leaves
from ...runtime import log
from ...runtime.errors import OperatorError, UnsupportedOpError
from ...runtime.frames import variables_of
from ...runtime.locations import frames_outward
from ...symbolic import UndecidedError
from ...torch.engine.fake_tensor import FakeTensor
from ...torch.engine.generators import given_generator, require_generator_for
from ...torch.engine.interception import Interception, handle_call
from ...torch_private import OpOverload
from .generators import Generator
from .host import HostTensors, is_real, is_stale
from .recorder import ScriptRecorder

# The largest new tensors that are real: in the model's own work, in a module's constructor, and anywhere else.
_MOST_IN_MODEL, _MOST_IN_CONSTRUCTOR, _MOST_DATA = 1 << 12, 1 << 18, 1 << 26
_MOST_RETURNED = 1 << 16


@dataclass(frozen=True)
class _Signature:
    """What an overload's schema says of its arguments."""

    # The positions and names of those that it writes to.
    written: tuple[tuple[int, str], ...]
    size_position: int | None
    only_views: bool
    takes_generator: bool


@cache
def _signature_of(overload: OpOverload) -> _Signature:
    arguments = torch_private.schema_of(overload).arguments
    names = [argument.name for argument in arguments]
    # That of `from_file` is one number, and what it maps takes no memory.
    has_shape = any(arg.name == "size" and isinstance(arg.type, torch.ListType) for arg in arguments)
    return _Signature(
        tuple((at, arg.name) for at, arg in enumerate(arguments) if arg.alias_info and arg.alias_info.is_write),
        names.index("size") if has_shape and not overload.is_view else None,
        overload.is_view or torch.Tag.inplace_view in overload.tags,
        "generator" in names,
    )


class ScriptInterception(Interception):
    """Runs an operator for real if it belongs to the data pipeline, and sends it to the recorder otherwise."""

    def __init__(self, recorder: ScriptRecorder, host: HostTensors) -> None:
        super().__init__()
        self._recorder, self._host = recorder, host
        self.is_optimizing = self._handles_weights = False

    @contextmanager
    def handling_weights(self) -> Iterator[None]:
        """A block whose tensors are weights or their state, and so fake even on the host."""
        before, self._handles_weights = self._handles_weights, True
        try:
            yield
        finally:
            self._handles_weights = before

    def __torch_dispatch__(self, overload: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if not isinstance(overload, OpOverload):
            return handle_call(self, overload, types, args, kwargs)
        signature = _signature_of(overload)
        if signature.takes_generator and (generator := given_generator(args, kwargs)) is not None:
            require_generator_for(args, kwargs, "cuda" if Generator.is_on_card(generator) else "cpu")
        if FakeTensor not in types and self._is_for_real(overload, signature, args, kwargs):
            try:
                return self._for_real(overload, args, kwargs)
            except (RuntimeError, IndexError) as error:
                raise self._in_our_words(error, overload, types, args, kwargs) from None
        return self._for_fake(overload, types, args, kwargs)

    def _in_our_words(self, error: Exception, *call: Any) -> Exception:
        """The rule's refusal, which shows the operands, if a script that catches `error` would catch it too."""
        try:
            self._for_fake(*call)
        except (UnsupportedOpError, UndecidedError):
            return error
        except OperatorError as refusal:
            return refusal if isinstance(refusal, type(error)) else error
        return error

    def _for_fake(self, overload: OpOverload, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        signature = _signature_of(overload)
        if signature.takes_generator:
            # Fake operators draw nothing.
            args = tuple(None if isinstance(arg, torch.Generator) else arg for arg in args)
            kwargs.pop("generator", None)
        targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in signature.written]
        tape, start = self._recorder.tape, len(self._recorder.tape)
        result = handle_call(self, overload, types, args, kwargs)
        if result is NotImplemented:
            return result
        is_new = len(tape) > start
        if is_new and tape[-1].call.operator.indexing is not None and not self._recorder.in_backward:
            self._recorder.require_indices_in_range(tape[-1])
        if is_new and tape[-1].operator == "binary_cross_entropy":
            self._recorder.require_probabilities(tape[-1])
        if is_new and tape[-1].call.operator.family is Family.CONVERSION and self._is_data_on_the_host(result):
            real = self._host.real(result)
            self._host.count(real)
            return real
        for target in filter(is_real, leaves(targets)):
            self._host.mark_stale(target)
        return targets[0] if len(targets) == 1 and is_real(targets[0]) and isinstance(result, FakeTensor) else result

    def _is_data_on_the_host(self, tensor: torch.Tensor) -> bool:
        """Whether it holds known integers from the card. They become real, since compiled code may read them."""
        if not isinstance(tensor, FakeTensor) or tensor.device.type != "cpu" or self._recorder.scope is not None:
            return False
        value = tensor._handle.value
        is_small = value.dtype.is_integer and tensor.numel() <= _MOST_RETURNED
        return is_small and tensor.is_contiguous() and self._recorder.contents.is_exact(value)

    def _for_real(self, overload: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch_private.no_python_dispatch():
            result = overload(*args, **kwargs)
        if not _signature_of(overload).only_views or overload is torch.ops.aten.lift_fresh.default:
            for tensor in filter(is_real, leaves(result)):
                self._host.count(tensor)
        return result

    def _is_for_real(self, overload: OpOverload, signature: _Signature, args: Any, kwargs: dict[str, Any]) -> bool:
        if overload.namespace == "c10d" or overload.namespace in torch_private.FUNCTIONAL_COLLECTIVES:
            return False
        largest, has_gradients = 0, False
        for item in leaves([*args, *kwargs.values()]):
            if isinstance(item, torch.device) and item.type != "cpu":
                return False
            if isinstance(item, torch.UntypedStorage):
                # A tensor is pointed at real memory, as when it is copied deeply or unpickled.
                return True
            if isinstance(item, torch.Tensor):
                if type(item).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                    return False
                if is_real(item) and is_stale(item) and not signature.only_views:
                    return False
                largest, has_gradients = max(largest, item.numel()), has_gradients or item.requires_grad
        if signature.only_views or torch_private.in_pytorchs_fake_mode():
            return True
        position = signature.size_position
        made = math.prod(args[position]) if position is not None and position < len(args) else 0
        # A model need not be a module. Whatever autograd follows belongs to one.
        is_in_model = self._recorder.scope is not None or (has_gradients and torch.is_grad_enabled())
        if is_in_model or self.is_optimizing or self._handles_weights or torch_private.backward_task_id() >= 0:
            # A blank tensor is there for the model's values, as FSDP's gathered weights are.
            is_blank = made > 0 and overload is torch.ops.aten.empty.memory_format
            elements, limit = max(largest, made), 0 if is_blank else _MOST_IN_MODEL
        else:
            is_weight = made > _MOST_IN_CONSTRUCTOR and _is_building_a_module()
            elements, limit = made, _MOST_IN_CONSTRUCTOR if is_weight else _MOST_DATA
        if elements > limit:
            log.debug(__name__, "%s on %d elements is fake: up to %d are real here", overload, elements, limit)
        return elements <= limit


def _is_building_a_module() -> bool:
    constructors = (frame for frame in frames_outward(sys._getframe()) if frame.f_code.co_name == "__init__")
    return any(isinstance(variables_of(frame).get("self"), torch.nn.Module) for frame in constructors)
