"""Tracing PyTorch code."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ..core.errors import NeedsNumbersError
from ..core.graph import Handle, Value
from ..program.program import Given, Role
from ..program.structure import KEEP, instances
from ..program.tracer import FRONTEND_ATTRIBUTE
from ..program.tracing import Tracing
from ..symbolic import MetaTensorError, Term
from .fake_tensor import FRONTEND, FakeTensor, real_handle, wrap
from .mode import Interception, on_cpu_if_meta
from .modules import ModuleCopier
from .overrides import overridden
from .symbols import SYMBOLIC_TYPES

# How PyTorch and Python say that some code cannot take a symbolic size. That is no fault of the model.
_WANTS_NUMBERS = re.compile(
    r"with symbolic sizes|\bSym(Int|Float|Bool)(ArrayRef)?\b|is_heap_allocated|concrete int"
)


def function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function as PyTorch code, so that it is traced with `torch.Tensor`s."""

    @functools.wraps(fn, updated=())
    def marked(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    vars(marked)[FRONTEND_ATTRIBUTE] = f"{__name__}:TorchTracing"
    vars(marked)["_marks"] = fn
    return marked


class TorchTracing(Tracing):
    frontend = FRONTEND
    holders_of_weights = (torch.nn.Module,)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.modules = ModuleCopier(self.recorder, self.rebuild, self._weight)
        self.notes["module_calls"] = self.modules.calls
        self._weights: dict[int, tuple[torch.Tensor, FakeTensor, Given]] = {}
        self._inside_module = False
        self._real_gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self.recorder.on_real_tensor = self._watch

    @contextmanager
    def entered(self) -> Iterator[None]:
        random_state = torch.get_rng_state()
        try:
            yield
        finally:
            for real, gradient in self._real_gradients.values():
                real.grad = gradient
            # The model may have called `manual_seed`.
            if not torch.equal(random_state, torch.get_rng_state()):
                torch.set_rng_state(random_state)

    def signature_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        function = getattr(function, "_marks", function)
        return function.forward if isinstance(function, torch.nn.Module) else function

    def prepare(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Callable[..., Any]:
        """Copy the modules first. The only module, or the one that is called, gives its weights' names as they are."""
        function = getattr(function, "_marks", function)
        owner = getattr(function, "__self__", function)
        modules = {name: each for name, each in arguments.items() if isinstance(each, torch.nn.Module)}
        if isinstance(owner, torch.nn.Module):
            self.rebuild(owner, "")
        elif len(modules) == 1:
            self.rebuild(next(iter(modules.values())), "")
        for name, module in modules.items():
            self.rebuild(module, name)
        return self.rebuild(function) if isinstance(owner, torch.nn.Module) else function  # type: ignore[no-any-return]

    def call(self, callee: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            with overridden(), Interception():
                result = callee(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            if not _WANTS_NUMBERS.search(str(error)) or isinstance(error, MetaTensorError):
                raise
            sizes = {name: each for name, each in self.assumptions.symbols.items() if not each.from_data}
            raise NeedsNumbersError(
                {name: self.assumptions.witness[name] for name in sizes}, pins=True
            ) from error
        self.notes["gradients"] = {
            given.name: fake.grad._handle.value
            for _, fake, given in self._weights.values()
            if fake.is_leaf and isinstance(fake.grad, FakeTensor)
        }
        return result

    def convert(self, item: Any, path: str) -> Any:
        if isinstance(item, torch.nn.Module):
            outer, self._inside_module = self._inside_module, True
            try:
                return self.modules.copy(item, path)
            finally:
                self._inside_module = outer
        if isinstance(item, torch.Tensor):
            if self._inside_module or id(item) in self._weights:
                return self._weight(item, path, Role.CONSTANT)
            return wrap(self.add_input(path, self._outer_handle(item).value)).requires_grad_(
                item.requires_grad
            )
        if self._inside_module and not isinstance(item, Term):
            return KEEP
        return super().convert(item.node.term if isinstance(item, SYMBOLIC_TYPES) else item, path)

    def export(self, item: Any) -> Any:
        if isinstance(item, SYMBOLIC_TYPES):
            return self.assumptions.simplify(item.node.term)
        if isinstance(item, torch.nn.Module):
            return item
        return super().export(FRONTEND.lift(item) if isinstance(item, torch.Tensor) else item)

    def values_in(self, tree: Any) -> list[Value]:
        fakes = instances(FakeTensor, tree, skip=self.holders_of_weights)
        return super().values_in(tree) + [each._handle.value for each in fakes.values()]

    def _outer_handle(self, tensor: torch.Tensor) -> Handle:
        return tensor._handle if isinstance(tensor, FakeTensor) else on_cpu_if_meta(real_handle(tensor))

    def _weight(self, tensor: torch.Tensor, name: str, role: Role) -> FakeTensor:
        if id(tensor) in self._weights:
            _, fake, given = self._weights[id(tensor)]
            if role is not Role.CONSTANT and name not in given.names:
                given.names.append(name)
            return fake
        fake = wrap(self.add_view(name, role, self.recorder.own(self._outer_handle(tensor))))
        if tensor.requires_grad:
            fake.requires_grad_()
        if extras := vars(tensor):
            vars(fake).update({key: item for key, item in extras.items() if key != "_handle"})
        if role is Role.PARAMETER:
            fake._is_param = True  # type: ignore[attr-defined]
        self._weights[id(tensor)] = tensor, fake, self.given[-1]
        return fake

    def _watch(self, real: torch.Tensor) -> None:
        """Autograd will hang fake gradients on a real tensor that the function closes over."""
        if real.requires_grad and real.is_leaf:
            self._real_gradients.setdefault(id(real), (real, real.grad))
