"""Carrying out recorded calls: each output is allocated from its rule's layout, and a kernel fills it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..core.devices import CPU
from ..core.dtypes import uint8
from ..core.forms import member_calls
from ..core.layout import Layout, contiguous, lies_within
from ..core.operators import Family, Operator, Returns
from ..core.tape import Call, Node, Storage, Value
from ..core.trees import layouts_in, leaves, map_layouts, map_leaves, with_tensors
from ..runtime.errors import RunError
from ..symbolic import Dim, Substitution, Term
from .protocol import Executor, Kernel

KERNEL_ERRORS = (ArithmeticError, LookupError, ValueError, TypeError, AttributeError, MemoryError)


def failure(node: Node, error: Exception) -> RunError:
    """Wrap what a kernel raised in a `RunError` with the line of its call."""
    reason = str(error) if node.call.operator.checks_values else f"{node.operator} failed: {error}"
    return RunError(f"{reason}\n  {node.place.with_source()}".rstrip())


@dataclass(frozen=True, slots=True)
class Template:
    """A call's arguments with plain numbers for sizes, and layouts where the arrays go."""

    args: Sequence[Any]
    # Where the tensors are among `args`, or None if some lie in lists or in `kwargs`.
    positions: Sequence[int] | None
    kwargs: dict[str, Any]

    def filled(self, arrays: list[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if self.positions is None:
            args, kwargs = with_tensors((self.args, self.kwargs), arrays)
            kwargs.pop("out", None)
            return args, kwargs
        args = list(self.args)
        for position, array in zip(self.positions, arrays):
            args[position] = array
        return args, self.kwargs


def needs_kernel(operator: Operator) -> bool:
    """Whether the operator computes anything beyond a layout or a copy."""
    if operator.base is not None:
        return needs_kernel(operator.base)
    only_relays = operator.returns in (Returns.SELF, Returns.REBOUND) and not operator.mutates
    return not (operator.returns is Returns.VIEW or only_relays or operator.uninitialized)


def depends_on_data(node: Node) -> bool:
    """Whether values decide any size or number of a call."""
    buffers = [value.storage.nbytes for value in (*node.inputs, *node.outputs)]
    parts = leaves((node.call.args, node.call.kwargs, node.call.result, buffers))
    return any(symbol.from_data for part in parts if isinstance(part, Layout | Term) for symbol in part.symbols)


def kernel_for(executor: Executor, operator: Operator) -> Kernel | None:
    own = executor.kernel(operator.name)
    if own is None and operator.member is not None:
        of_member = kernel_for(executor, operator.member)
        return of_member and partial(_for_each, executor, operator.member, of_member)
    return own if own is not None or operator.base is None else kernel_for(executor, operator.base)


def _for_each(executor: Executor, member: Operator, kernel: Kernel, outs: Any, *args: Any, **kwargs: Any) -> None:
    for out, (own, named) in zip(args[0] if outs is None else outs, member_calls(member, args, kwargs)):
        returned = kernel(out, *own, **named)
        if returned is not None and returned is not out:
            executor.copy(out, returned)


def can_run(executor: Executor, operator: Operator) -> bool:
    return not needs_kernel(operator) or kernel_for(executor, operator) is not None


def require_kernels(executor: Executor, operators: Iterable[Operator]) -> None:
    """Raise `RunError` if any of the operators cannot be run. One that only checks values may lack its kernel."""
    needed = {operator for operator in operators if not operator.checks_values}
    if missing := sorted(operator.name for operator in needed if not can_run(executor, operator)):
        raise RunError(f"the {executor.name} executor has no kernel for: {', '.join(missing)}")


class Interpreter:
    """The buffers and bound sizes of one run."""

    def __init__(self, executor: Executor, sizes: Mapping[str, Any], checking: bool = False) -> None:
        self.executor, self._checking = executor, checking
        self.sizes = dict(sizes)
        self.buffers: dict[Storage, Any] = {}
        self.evaluate = Substitution(self.sizes)
        self.memo: dict[Any, Any] = {}

    def concrete(self, layout: Layout) -> Layout:
        found: Layout | None = self.memo.get(layout)
        if found is None:
            found = self.memo[layout] = layout.map_sizes(self.evaluate)
        return found

    def release(self, storage: Storage, heir: Storage | None) -> None:
        buffer = self.buffers.pop(storage, None)
        if heir is not None and buffer is not None:
            self.buffers[heir] = buffer

    def copied(self, value: Value) -> Any:
        copy = self._temporary(contiguous(value.layout.shape, value.layout.dtype, value.layout.device))
        self.executor.copy(copy, self.read(value))
        return copy

    def load(self, storage: Storage, private: bool) -> None:
        """Bring in a constant. A private one is copied, so that writes do not reach its owner."""
        assert storage.source is not None
        data = storage.source.read()
        layout = contiguous([len(data)], uint8, CPU)
        self.store(Value(layout, storage), self.executor.as_array(data), private)

    def store(self, value: Value, array: Any, private: bool = False) -> bool:
        """Make `array` the contents of a tensor. True if the tensor now shares its memory."""
        layout = self.concrete(value.layout)
        fills_storage = value.storage not in self.buffers and layout.nbytes >= self.evaluate(value.storage.nbytes)
        buffer = self.executor.borrow(array, layout) if fills_storage and not private else None
        if buffer is not None:
            self.buffers[value.storage] = buffer
        else:
            self._write(value, array)
        return buffer is not None

    def raw(self, value: Value) -> Any:
        layout, storage = self.concrete(value.layout), value.storage
        if (layout, storage.nbytes) not in self.memo:
            if not lies_within(layout, self.evaluate(storage.nbytes)):
                raise RunError(f"the tensor {layout} reaches outside its buffer")
            self.memo[layout, storage.nbytes] = True
        if storage not in self.buffers:
            self.buffers[storage] = self.executor.allocate(self.evaluate(storage.nbytes), layout.device)
        return self.executor.view(self.buffers[storage], layout)

    def read(self, value: Value) -> Any:
        array, layout = self.raw(value), value.layout
        return self.executor.flipped(array, layout.conj, layout.neg) if layout.conj or layout.neg else array

    def _write(self, value: Value, array: Any) -> None:
        if value.layout.conj or value.layout.neg:
            array = self.executor.flipped(array, value.layout.conj, value.layout.neg)
        self.executor.copy(self.raw(value), array)

    def step(self, node: Node, targets: list[Any] | None = None) -> None:
        """Carry out a call. `targets` are arrays that take its results in place of its own tensors."""
        call, operator = node.call, node.call.operator
        if needs_kernel(operator):
            try:
                self._compute(node, targets)
            except KERNEL_ERRORS as error:
                raise failure(node, error) from error
        elif operator.base is not None:
            for view, target in zip(leaves(call.computed), node.outputs):
                self._write(target, self.read(Value(view, node.inputs[0].storage)))
        elif operator.returns is Returns.SELF and node.outputs[0].storage is not node.inputs[0].storage:
            old, new = node.inputs[0].storage, node.outputs[0].storage
            kept = contiguous([self.evaluate(old.nbytes)], uint8, call.layouts[0].device)
            self._write(Value(kept, new), self.raw(Value(kept, old)))

    def _compute(self, node: Node, targets: list[Any] | None) -> None:
        call, operator = node.call, node.call.operator
        own = self.executor.kernel(operator.name)
        kernel = own or kernel_for(self.executor, operator)
        if kernel is None:
            raise RunError(f"the {self.executor.name} executor has no kernel for {operator.name}")
        arrays = [self.read(value) for value in node.inputs]
        args, kwargs = self.template(call).filled(arrays)
        if call.binds and operator.returns is not Returns.NUMBER:
            self._bind_results(node, kernel(None, *args, **kwargs))
            return
        if targets is None:
            targets = [
                self.read(value) if value.layout.conj or value.layout.neg else self.raw(value) for value in node.outputs
            ]
        if operator.returns is Returns.SELF:
            targets = arrays[:1]
        outs = targets
        if own is None and operator.base is not None and not may_write_directly(kernel, node):
            outs = leaves(map_layouts(self._temporary, call.computed))
        is_empty = targets and set(call.written) <= set(call.targets) and all(0 in target.shape for target in targets)
        # `index_select` refuses indices out of range even then.
        if is_empty and not (operator.family is Family.GATHER and operator.indexing):
            return
        returned = kernel(with_tensors(call.result, outs), *args, **kwargs)
        results = outs if returned is None else _tensor_results(call.result, returned)
        for target, result in zip(targets, results, strict=True):
            if result is not target:
                if self._checking:
                    _require_agreement(target, result)
                self.executor.copy(target, result)
        changed = [
            *zip(node.outputs, targets),
            *[(node.inputs[i], arrays[i]) for i in call.written if i not in call.targets],
        ]
        for value, array in changed:
            if value.layout.conj or value.layout.neg:
                self._write(value, array)
        if call.binds:
            number = targets[0].item()
            self.sizes[call.binds[0].name] = int(number) if isinstance(number, bool) else number

    def template(self, call: Call) -> Template:
        found: Template | None = self.memo.get(call)
        if found is None:
            args, kwargs = map_leaves(self.evaluate, (call.args, call.kwargs))
            positions = [position for position, arg in enumerate(args) if type(arg) is Layout]
            is_flat = len(positions) == len(layouts_in((args, kwargs))) and "out" not in kwargs
            found = self.memo[call] = Template(args, positions if is_flat else None, kwargs)
        return found

    def _temporary(self, layout: Layout) -> Any:
        layout = self.concrete(layout)
        return self.executor.view(self.executor.allocate(int(layout.storage_bytes), layout.device), layout)

    def _bind_results(self, node: Node, returned: Any) -> None:
        results = _tensor_results(node.call.result, returned)
        for value, result in zip(node.outputs, results, strict=True):
            for size, actual in zip(value.layout.shape, result.shape):
                if isinstance(size, Dim) and size.symbol in node.call.binds:
                    self.sizes[size.name] = actual
        for value, result in zip(node.outputs, results):
            self._write(value, result)


def _tensor_results(result: Any, returned: Any) -> Sequence[Any]:
    """What a kernel returned for each tensor of the rule's result."""
    if type(result) is Layout:
        return [returned]
    if not isinstance(result, list | tuple):
        return []
    return [piece for part, got in zip(result, returned, strict=True) for piece in _tensor_results(part, got)]


def _require_agreement(target: Any, result: Any) -> None:
    """Raise if a kernel's result contradicts its rule. One number for all elements, or a wider type, is fine."""
    shape = tuple(getattr(result, "shape", ()))
    if shape and shape != tuple(target.shape):
        raise ValueError(f"the kernel gave shape {list(shape)}, but the rule says {list(target.shape)}")
    if shape and "complex" in str(result.dtype) and "int" in str(target.dtype):
        raise ValueError(f"the kernel gave {result.dtype}, but the rule says {target.dtype}")


def may_write_directly(kernel: Kernel, node: Node) -> bool:
    """Whether a functional kernel can fill the tensor that a derived form writes to."""
    call = node.call
    if [layout.dtype for layout in leaves(call.computed) if layout] != [layout.dtype for layout in call.layouts]:
        return False
    read = [value for index, value in enumerate(node.inputs) if index not in call.targets]
    if any(value.storage is target.storage for value in read for target in node.outputs):
        return False
    reads_target = call.operator.returns is Returns.SELF and not call.operator.ignores_first
    return not reads_target or getattr(kernel, "elementwise", False)
