"""`fake_mode`: a block in which PyTorch allocates nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from ... import torch_private
from ...core.devices import CPU
from ...core.tape import Handle, Value
from ...symbolic import Assumptions, Kind, SpecError
from ...symbolic.conditions import conjuncts
from ...tensor.tensor import MetaTensor
from ...torch_private import FAKE_SLOT, OpOverload
from ...tracing.dispatch import Recorder, current
from ..engine.fake_tensor import FakeTensor, real_handle, wrap
from ..engine.interception import Interception
from ..module_copies import weight_tables
from ..patches.patcher import PATCHER, override_symbolic
from ..sparse.tensor import SparseTensor, parts_of, with_parts, wrap_sparse

if TYPE_CHECKING:
    import sympy


class _Presence(torch_private.FakeSlotMode):
    """Where this slot is filled, PyTorch takes `device="cuda"` without starting a driver. It does nothing else."""

    def __torch_dispatch__(self, overload: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return overload(*args, **(kwargs or {}))


@contextmanager
def intercepted(is_static: bool = False, mode: Interception | None = None) -> Iterator[None]:
    """Apply the patches and modes under which tensors are fake. `is_static` says that no size is symbolic so far."""
    with ExitStack() as undo:
        undo.enter_context(PATCHER.applied())
        if not is_static:
            override_symbolic()
        if (outer := torch_private.empty_slot(FAKE_SLOT)) is not None:
            undo.callback(torch_private.fill_slot, outer)
        # PyTorch 2.6 crashes as it pops a mode to which nothing else refers.
        presence = _Presence()
        torch_private.fill_slot(presence)
        undo.callback(torch_private.empty_slot, FAKE_SLOT)
        # Makes `torch.tensor(..., device=)` move its data through dispatch.
        undo.callback(torch_private.set_lifts_on_cpu, torch_private.lifts_on_cpu())
        torch_private.set_lifts_on_cpu(True)
        undo.enter_context((mode or Interception()).resumed())
        yield


class FakeMode:
    """What `fake_mode()` yields: it makes fake copies of tensors, and lists what the block has assumed of sizes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def fake(self, tensor: torch.Tensor | MetaTensor) -> torch.Tensor:
        """A fake tensor with the layout of a real tensor, one on PyTorch's meta device, or a MetaTensor.

        A real tensor is its own example for values on demand, and is never written to.
        """
        if isinstance(tensor, FakeTensor | SparseTensor):
            return tensor
        if isinstance(tensor, MetaTensor):
            if isinstance(decider := self._recorder.decider, Assumptions):
                decider.declare(sorted(tensor._handle.value.layout.symbols, key=lambda each: each.name))
            return wrap(tensor._handle)
        if not isinstance(tensor, torch.Tensor):
            raise SpecError(f"fake takes a torch.Tensor or a MetaTensor, not a {type(tensor).__name__}")
        made: torch.Tensor
        if (array := parts_of(tensor)) is not None:
            made = wrap_sparse(with_parts(array, lambda part, _: self.fake(part)))
        else:
            made = wrap(on_cpu_if_meta(real_handle(tensor)))
        made.requires_grad_(tensor.requires_grad)
        return torch.nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else made

    @property
    def constraints(self) -> list[sympy.Basic]:
        """The sympy conditions on sizes that the block has assumed so far."""
        from ...symbolic.export import to_sympy

        assumed = getattr(self._recorder.decider, "conditions", [])
        on_sizes = [each.test for each in assumed if each.kind is not Kind.VALUE and not each.reads_values]
        return [to_sympy(part) for test in on_sizes for part in conjuncts(test)]


def fake_weights(model: torch.nn.Module, mode: FakeMode) -> None:
    """Replace a module's parameters and buffers by fake ones, so that it can move to a modelled GPU."""
    # Held so that each `id` stays its own while the tables change.
    originals = [*model.parameters(), *model.buffers()]
    fakes = {id(parameter): mode.fake(parameter) for parameter in originals}
    for module in model.modules():
        for table in weight_tables(module):
            table.update({name: fakes[id(item)] for name, item in table.items() if item is not None})


def on_cpu_if_meta(handle: Handle) -> Handle:
    """Move a handle from the meta device to the CPU. Meta means "no data", which fake tensors have on any device."""
    layout = handle.value.layout
    if layout.device != "meta":
        return handle
    return Handle(Value(layout.replace(device=CPU), handle.value.storage), handle)


def fake_mode() -> AbstractContextManager[FakeMode]:
    """A block in which `torch.empty`, `nn.Linear` and the rest make fake tensors, which hold no data.

    Build a model in it that is too large for this machine, or for a GPU that is not there. Its tensors stay usable
    after the block, for `trace`, `check` and `estimate_memory`. The block yields a `FakeMode`.
    """
    return _fake_mode()


@contextmanager
def _fake_mode() -> Iterator[FakeMode]:
    # A nested block, in a trace too, is part of the outer one.
    recorder = current() if current().decider.records else Recorder.with_assumptions(None)
    with recorder.activated(), intercepted():
        yield FakeMode(recorder)
