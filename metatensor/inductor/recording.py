"""Running Inductor's generated Python on meta tensors, and noting what it allocates, calls and frees."""

from __future__ import annotations

import ast
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._inductor.select_algorithm import extern_kernels
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.utils._python_dispatch import TorchDispatchMode

from ..core.trees import leaves, map_leaves
from .cards import convolution_format
from .messages import ALLOCATE, COMPLEX, DEVICE, FREE, FUSED, LIBRARY, OPAQUE, TENSOR, TORCH, Event, Tensor
from .replay import NAMESPACE

_META = torch.device("meta")
_CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)
_ALLOCATIONS = (torch.ops.aten.empty_strided.default, torch.ops.aten.empty.memory_format)


class Recording(TorchDispatchMode):
    """The events so far, and the buffers that they number."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.events: list[Event] = []
        self.buffer_bytes: list[int] = []
        self.origin = 0
        self._numbers: dict[int, int] = {}

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def describe(self, tensor: torch.Tensor) -> Tensor:
        """The tensor's layout and buffer. A buffer gets its number when it is first met, and its end is noted."""
        storage = tensor.untyped_storage()
        if storage._cdata not in self._numbers:
            self._numbers[storage._cdata] = len(self.buffer_bytes)
            self.buffer_bytes.append(storage.nbytes())
            weakref.finalize(storage, self._note_free, storage._cdata)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return Tensor(tensor.shape, tensor.stride(), int(tensor.storage_offset()), dtype, self._numbers[storage._cdata])

    def _note_free(self, identity: int) -> None:
        self.events.append(Event(FREE, self.origin, self._numbers.pop(identity)))

    def __torch_dispatch__(self, overload: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        # These wrap a random operator that the backward pass runs again.
        if overload is run_and_save_rng_state:
            return torch.empty(0, dtype=torch.uint8, device=_META), self.__torch_dispatch__(
                args[0], types, args[1:], kwargs
            )
        if overload is run_with_rng_state:
            return self.__torch_dispatch__(args[1], types, args[2:], kwargs)
        try:
            result = overload(*args, **(kwargs or {}))
        except NotImplementedError:
            # Some `out=` forms have no kernel for the meta device, such as that of the float8 product.
            if (result := (kwargs or {}).get("out")) is None:
                raise
        if overload.is_view:
            return result
        if overload in _CONVOLUTIONS:
            result = _as_convolved(result, args)
        args, kwargs = map_leaves(self._encoded, (args, kwargs or {}))
        results = [self.describe(leaf) for leaf in leaves(result) if isinstance(leaf, torch.Tensor)]
        if overload in _ALLOCATIONS:
            self.events.append(Event(ALLOCATE, self.origin, None, results))
        elif overload.namespace == NAMESPACE:
            self.events.append(Event(OPAQUE, args[0], args[1:], results))
        else:
            self.events.append(Event(LIBRARY, self.origin, (overload.name(), args, kwargs), results))
        return result

    def _encoded(self, arg: object) -> object:
        if isinstance(arg, torch.Tensor):
            return {TENSOR: self.describe(arg)}
        if isinstance(arg, torch.dtype | torch.layout | torch.memory_format):
            return {TORCH: str(arg).removeprefix("torch.")}
        if isinstance(arg, complex):
            return {COMPLEX: (arg.real, arg.imag)}
        return {DEVICE: None} if isinstance(arg, torch.device) else arg

    def _fused_kernel(self, *operands: tuple[torch.Tensor, int]) -> None:
        moved = [(self.describe(tensor).buffer, nbytes) for tensor, nbytes in operands]
        self.events.append(Event(FUSED, self.origin, moved))

    def _cpp_kernel(self, *args: object) -> None:
        self._fused_kernel(*[(arg, arg.nbytes) for arg in args if isinstance(arg, torch.Tensor)])

    def function_in(self, source: str, constants: Mapping[str, torch.Tensor]) -> Callable[[list[Any]], Any]:
        """The `call` of a generated module, with recorders for its kernels. The rest of the module is not run."""
        statements = ast.parse(source).body
        names: dict[str, Any] = {
            "torch": torch,
            "aten": torch.ops.aten,
            "inductor_ops": torch.ops.inductor,
            "extern_kernels": extern_kernels,
            "math": math,
            "inf": math.inf,
            "nan": math.nan,
            "device": lambda *_, **__: _META,
            "reinterpret_tensor": torch._C._dynamo.guards._reinterpret_tensor,  # type: ignore[attr-defined]
            "fused_kernel": self._fused_kernel,
            "set_origin": partial(setattr, self, "origin"),
            **{f"empty_strided_{kind}": _empty_strided for kind in ("cpu", "cpu_pinned", "cuda")},
            **dict.fromkeys(("copy_misaligned", "copy_if_misaligned"), lambda tensor: tensor),
            **{name: torch.empty_like(tensor, device=_META) for name, tensor in constants.items()},
        }
        for statement in statements:
            if isinstance(statement, ast.Assign) and ast.unparse(statement.value).startswith("async_compile."):
                names[ast.unparse(statement.targets[0])] = self._cpp_kernel
        call = next(statement for statement in statements if getattr(statement, "name", None) == "call")
        exec(compile(ast.Module([call], []), "<inductor>", "exec"), names)

        def recorded(args: list[Any]) -> Any:
            with self:
                return names["call"](args)

        recorded._boxed_call = True  # type: ignore[attr-defined]
        return recorded


def _as_convolved(result: Any, args: Sequence[object]) -> Any:
    """The meta kernels do not give their results the order in memory that the real ones do."""
    order = convolution_format(*[arg for arg in args if isinstance(arg, torch.Tensor)])

    def in_order(made: torch.Tensor | None) -> torch.Tensor | None:
        return made if made is None or made.ndim < 4 else made.contiguous(memory_format=order)

    return map_leaves(in_order, result)


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=_META)
