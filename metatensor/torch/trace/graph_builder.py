"""Tracing PyTorch code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from ...core.devices import CPU
from ...core.dtypes import uint8
from ...core.layout import contiguous
from ...core.memory_annotations import GRADIENTS, PARAMETERS, STATE
from ...core.tape import Handle, Storage, Value, has_handle
from ...executors.sources import ArraySource
from ...executors.sparse import as_jagged_array
from ...graph.graph import GraphInput, Role
from ...graph.recipes import CheckpointFormat
from ...graph.sparse import JaggedArray, SparseArray
from ...graph.structure import KEEP, instances, join
from ...runtime.errors import NeedsNumbersError
from ...runtime.locations import location_of_error
from ...symbolic import MetaTensorError, Steering, Substitution, Term, UndecidedError, symbols_of
from ...symbolic.assumptions import PINNED
from ...symbolic.sizes import of_atom
from ...tensor.graph_builder import MetaGraphBuilder
from ...torch_messages import Message
from ...torch_private import CHILD_TABLE, PARAMETER_FLAG, local_shard, uncompiled
from ...tracing.builder import Specialization
from ...tracing.frontend import Frontend, unmarked
from ..cuda.runtime import allowed_tf32
from ..engine.conversion import traced_layout
from ..engine.fake_tensor import ADAPTER, FakeTensor, real_handle, wrap
from ..engine.missing_hardware import missing_hardware
from ..engine.saved_tensors import spoiling_write
from ..engine.subclasses import inner_tensors, is_wrapper_subclass, rebuilt_subclass
from ..engine.symbols import SYMBOLIC_TYPES, term_of
from ..engine.trace_state import cross_backward, trace_state
from ..hf.checkpoint_formats import checkpoint_formats
from ..module_copies import LAZY_DEVICE, ModuleCopier, path_of, weight_tables
from ..patches.jagged import jagged_tensor
from ..patches.new_parameters import NewParameters
from ..patches.patcher import libraries_to_patch, override_symbolic, replacement_for
from ..patches.shims import NUMPY_CALLS, SHAPE_METHODS, TorchShims, may_create_arrays
from ..patches.size_keys import SIZE_KEYS, has_symbolic_keys, keyed_state
from ..sparse.tensor import SparseTensor, parts_of, with_parts, wrap_sparse
from ..torchscript.modules import interpreted_function
from .loops import TorchLoops
from .mode import intercepted, on_cpu_if_meta
from .packed_parameters import note_if_packed
from .state_restoration import capture_modes, keep_optimizer, kept_global_state, reachable_modules


def function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function as PyTorch code, so that it is traced with `torch.Tensor`s.

    A module, or a function that gets a module or a tensor of PyTorch's, needs no mark. Called directly, the marked
    function acts as before.
    """
    return FRONTEND.mark(fn)


class _Weight(NamedTuple):
    """A tensor that a module or an optimizer holds. The original is kept so that its `id` stays its own."""

    original: torch.Tensor
    fake: torch.Tensor
    input: GraphInput


class TorchGraphBuilder(MetaGraphBuilder):
    """Traces PyTorch code on copies of its modules. It is also the `TraceObserver` of its own trace."""

    adapter = ADAPTER
    holders_of_weights = (torch.nn.Module,)
    shims = TorchShims()
    loop_support = TorchLoops
    is_default = False

    def __init__(self, steering: Steering | None, specializations: Sequence[Specialization]) -> None:
        super().__init__(steering, specializations)
        self.modules = ModuleCopier(self.recorder, self.rebuild, self._weight, self.snapshot.other_threads.exist)
        self.snapshot.tensor_types = (torch.Tensor, *SYMBOLIC_TYPES)
        self.snapshot.module_types = (torch.nn.Module,)
        self.module_calls, self.module_types = self.modules.calls, self.modules.types
        self._weights: dict[int, _Weight] = {}
        self._sparse_weights: dict[int, _Weight] = {}
        self._ragged_sources: dict[int, torch.Tensor] = {}
        # The role of the tensors that are met inside a module or an optimizer.
        self._inner_role: Role | None = None
        self._real_leaves: dict[int, torch.Tensor] = {}
        self._new_parameters = NewParameters(self.recorder)
        self._optimizers: list[torch.optim.Optimizer] = []
        self._names: dict[int, str] = {}
        self._undo = ExitStack()
        self._state = trace_state(self.recorder)
        self.assumptions.on_symbol = override_symbolic

    @contextmanager
    def entered(self) -> Iterator[None]:
        with kept_global_state(self.snapshot.other_threads) as self._undo:
            try:
                self._state.observer = self
                yield
                self._new_parameters.name_after(self.modules.copies)
                self.recorder.memory.tf32 = allowed_tf32()
            finally:
                self._state.observer = None
                self._state.autocast_cache.clear()
                self._state.generators.restore()

    @staticmethod
    def classes_in(arguments: Sequence[object]) -> Iterable[type]:
        owners = [getattr(argument, "__self__", argument) if callable(argument) else argument for argument in arguments]
        waiting = [owner for owner in owners if isinstance(owner, torch.nn.Module)]
        # `modules()` would take several times as long, and this runs before every first trace.
        seen: dict[int, type] = {}
        while waiting:
            module = waiting.pop()
            if module is not None and id(module) not in seen:
                seen[id(module)] = type(module)
                waiting += getattr(module, CHILD_TABLE).values()
        return set(seen.values())

    @staticmethod
    def checkpoint_formats(function: Any, arguments: Sequence[object]) -> Sequence[CheckpointFormat]:
        """The checkpoint formats of the module whose weights keep their names in `prepare`."""
        function = unmarked(function)
        owner = getattr(function, "__self__", function)
        candidates = [owner] if isinstance(owner, torch.nn.Module) else arguments
        modules = [module for module in candidates if isinstance(module, torch.nn.Module)]
        return checkpoint_formats(uncompiled(modules[0])) if len(modules) == 1 else ()

    def signature_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        function = unmarked(function)
        if isinstance(function, torch.ScriptFunction):
            return interpreted_function(function)
        return uncompiled(function).forward if isinstance(function, torch.nn.Module) else function

    def prepare(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Callable[..., Any]:
        """Copy the modules, and return what to call. The called module, or the only one, keeps its weights' names."""
        function = unmarked(function)
        owner = getattr(function, "__self__", function)
        modules = {name: module for name, module in arguments.items() if isinstance(module, torch.nn.Module)}
        if not isinstance(owner, torch.nn.Module):
            for module in {id(module): module for module in reachable_modules(function)}.values():
                for parameter in module.parameters():
                    if parameter.requires_grad:
                        self.on_real_tensor(parameter)
        if isinstance(owner, torch.nn.Module):
            self.rebuild(owner, "")
        elif len(modules) == 1:
            self.rebuild(next(iter(modules.values())), "")
        for name, module in modules.items():
            self.rebuild(module, name)
        return self.rebuild(function) if isinstance(owner, torch.nn.Module) else function

    def keep_state(self, callee: Callable[..., Any], arguments: list[Any]) -> None:
        modules, copies = self.modules, self.rebuild.copies()
        roots = [callee, *[copies.get(id(argument), argument) for argument in arguments], *modules.attributes]
        # A hook may remove itself through a handle that it closes over.
        roots += [*modules.hook_tables, *set(map(type, modules.copies))]
        self.snapshot.add(roots, copies, disposable=modules.copies)

    def call(self, callee: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._state.has_gpu = any(given.value.layout.device != CPU for given in self.inputs)
        patched, keyed = libraries_to_patch(), keyed_state()
        self._undo.callback(keyed.clear)
        try:
            # TorchScript's optimizer would specialize a function to the sizes that it first meets.
            with intercepted(is_static=not self.assumptions.symbols), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                result = callee(*args, **kwargs)
        except Exception as error:
            # A library that the model imported only just now was not patched for this trace.
            self.wants_another_trace = libraries_to_patch() != patched
            # einops, for one, catches the refusal of a hash, and needs no hooks.
            keyed.pinning_code |= keyed.refused_code if isinstance(error, TypeError) else {}
            if Message.PRINTS_SIZES.search(error):
                self._forget_pins_of(error)
                if (fault := spoiling_write(error, self.tape, Substitution(self.assumptions.witness))) is not None:
                    raise fault from error
            refusal = self._as_refusal(error)
            if refusal is None:
                raise
            raise refusal from error
        finally:
            self._ask_for_hooks(keyed.pinning_code)
        if keyed.tables and has_symbolic_keys(result):
            raise self._request_for_numbers()
        if self.recorder.in_backward:
            cross_backward(self.recorder)
        if self._state.shared:
            outliving = {tensor._handle.value.storage for tensor in instances(FakeTensor, result).values()}
            outliving |= {given.value.storage for given in self.inputs}
            for shared in self._state.shared:
                shared.require_unchanged(self.tape, outliving)
        for optimizer in self._optimizers:
            for parameter, state in optimizer.state.items():
                for key, tensor in state.items():
                    self._label(tensor, STATE, f"{self._name_of(parameter)}:{key}")
        return result

    def _ask_for_hooks(self, hashing: Mapping[int, CodeType]) -> None:
        """Request the hooks with which the code that pinned or hashed a size may keep it a formula."""
        pinning = self.assumptions.pinning_globals
        wanted = {
            SHAPE_METHODS: [code for code in pinning if "numel" in code.co_names],
            NUMPY_CALLS: [code for code, names in pinning.items() if may_create_arrays(code, names)],
            SIZE_KEYS: list(hashing.values()),
        }
        self.wanted_hooks |= {hooks: codes for hooks, codes in wanted.items() if codes}

    def _forget_pins_of(self, error: Exception) -> None:
        """Drop the sizes that were pinned only because PyTorch printed them in the error's message."""
        conditions, line = self.assumptions.conditions, location_of_error(error).position
        while conditions and conditions[-1].reason == PINNED and conditions[-1].place.position in (line, ""):
            conditions.pop()

    def _as_refusal(self, error: Exception) -> Exception | None:
        """Return what to raise instead if an error shows a limit of tracing, and not a fault of the model."""
        message = str(error)
        if (refusal := missing_hardware(error)) is not None:
            return refusal
        if not isinstance(error, RuntimeError | TypeError | AssertionError | AttributeError):
            return None
        if "FakeTensor" in message and isinstance(error, TypeError | AttributeError) and self._has_numpy_inputs:
            first_line, _, _ = message.partition("\n")
            advice = "convert it before the call, or close over it to make it a constant"
            return UndecidedError(
                f"a NumPy array among the arguments is traced as a tensor ({first_line[:120]}); {advice}"
            )
        if Message.NEEDS_PLAIN_SIZES.search(error) and not isinstance(error, MetaTensorError):
            return self._request_for_numbers()
        return None

    @property
    def _has_numpy_inputs(self) -> bool:
        return any(isinstance(given.value.storage.source, ArraySource) and not given.declared for given in self.inputs)

    def _request_for_numbers(self) -> NeedsNumbersError:
        sizes = {name: symbol for name, symbol in self.assumptions.symbols.items() if not symbol.from_data}
        narrowed = {name: self.assumptions.simplify(of_atom(symbol)) for name, symbol in sizes.items()}
        fixed = {specialization.name for specialization in self.specializations}
        settled = {name: size for name, size in narrowed.items() if isinstance(size, int) and name not in fixed}
        if settled:
            # A branch has left these only one value, so nothing is lost with plain numbers.
            return NeedsNumbersError(settled)
        return NeedsNumbersError({name: self.assumptions.witness[name] for name in sizes}, pins=True)

    def convert(self, item: Any, path: str) -> Any:
        if isinstance(item, torch.nn.Module):
            with self._inside(Role.CONSTANT):
                return self.modules.copy(item, path)
        if type(item) is BuiltinFunctionType and (replacement := replacement_for(item)) is not None:
            return replacement
        if type(item) is FunctionType and self._inner_role is Role.CONSTANT:
            return self.rebuild.closure(item)
        if isinstance(item, RemovableHandle):
            return self.modules.handle(item)
        if isinstance(item, torch.optim.Optimizer) and self._inner_role is not Role.STATE:
            with self._inside(Role.STATE):
                return self.rebuild(item, path)
        if isinstance(item, torch.Tensor):
            if self._inner_role or id(item) in self._weights or id(item) in self._sparse_weights:
                return self._weight(item, path, self._inner_role or Role.CONSTANT)
            return self._input(item, path)
        if self._inner_role and not isinstance(item, Term):
            return KEEP
        return super().convert(term_of(item), path)

    @contextmanager
    def _inside(self, role: Role) -> Iterator[None]:
        outer, self._inner_role = self._inner_role, role
        try:
            yield
        finally:
            self._inner_role = outer

    def _input(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        if (jagged := as_jagged_array(tensor)) is not None:
            return self._jagged_input(jagged, path).requires_grad_(tensor.requires_grad)
        if (array := parts_of(tensor)) is not None:
            return self._sparse_input(array, path).requires_grad_(tensor.requires_grad)
        if is_wrapper_subclass(tensor):
            return rebuilt_subclass(tensor, lambda inner, name: self._input(inner, f"{path}.{name}"))
        return wrap(self.add_user_input(path, self._outer_handle(tensor).value)).requires_grad_(tensor.requires_grad)

    def _sparse_input(self, array: SparseArray, path: str) -> torch.Tensor:
        """Add a sparse input's parts. They do not show its shape, so one more input without elements has that."""
        layout = contiguous([*map(term_of, array.shape), 0], uint8, CPU)
        shape_part = wrap(self.add_user_input(f"{path}.{array.shape_part}", Value(layout, Storage(0, None))))
        array = with_parts(array, lambda part, name: self._input(part, f"{path}.{name}"))
        return wrap_sparse(replace(array, shape=tuple(shape_part.shape[:-1])))

    def _jagged_input(self, array: JaggedArray, path: str) -> torch.Tensor:
        """Add a jagged input's parts. Offsets that were one object stay so, since that makes one ragged size."""
        parts: dict[str, Any] = {
            name: self._input(part, f"{path}.{name}").detach() for name, part in array.parts.items()
        }
        for name in parts.keys() & {"offsets", "lengths"}:
            parts[name] = self._ragged_sources.setdefault(id(array.parts[name]), parts[name])
        return jagged_tensor(replace(array, **parts))

    def _sparse_weight(self, tensor: torch.Tensor, array: SparseArray, name: str, role: Role) -> torch.Tensor:
        if id(tensor) not in self._sparse_weights:
            # A model that was built without data may have left open how many entries there are.
            for symbol in symbols_of(term_of(array.nnz)):
                if symbol.from_data and symbol.high != math.inf:
                    self.assumptions.declare([symbol])
                    self.assumptions.value_ranges[symbol.name] = int(symbol.low), int(symbol.high)
            # Only the values are learnt.
            roles = dict.fromkeys(array.parts, Role.BUFFER if role is Role.PARAMETER else role) | {"values": role}
            made = wrap_sparse(with_parts(array, lambda part, key: self._weight(part, f"{name}.{key}", roles[key])))
            self.inputs[-1].is_trainable = tensor.requires_grad
            setattr(made, PARAMETER_FLAG, role is Role.PARAMETER)
            self._sparse_weights[id(tensor)] = _Weight(
                tensor, made.requires_grad_(tensor.requires_grad), self.inputs[-1]
            )
        return self._sparse_weights[id(tensor)].fake

    def export(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor) and has_handle(item):
            # What `Tensor.numpy` gave.
            item = wrap(item._handle)
        if isinstance(item, SYMBOLIC_TYPES):
            return self.assumptions.simplify(item.node.term)
        if isinstance(item, torch.nn.Module):
            return item
        if isinstance(item, torch.Tensor) and (jagged := as_jagged_array(item)) is not None:
            return JaggedArray(
                self.export(jagged.values),
                self.export(jagged.offsets),
                jagged.lengths if jagged.lengths is None else self.export(jagged.lengths),
                jagged.axis,
            )
        if isinstance(item, torch.Tensor) and (array := parts_of(item)) is not None:
            shape = tuple(self.assumptions.simplify(term_of(size)) for size in array.shape)
            return replace(with_parts(array, lambda part, _: self.export(part)), shape=shape)
        if isinstance(item, torch.Tensor) and is_wrapper_subclass(item):
            parts = [self.export(tensor) for tensor in inner_tensors(item).values()]
            return parts[0] if len(parts) == 1 else dict(zip(inner_tensors(item), parts))
        return super().export(ADAPTER.lift(item) if isinstance(item, torch.Tensor) else item)

    def _outer_handle(self, tensor: torch.Tensor) -> Handle:
        return tensor._handle if isinstance(tensor, FakeTensor) else on_cpu_if_meta(real_handle(tensor))

    def _weight(self, tensor: torch.Tensor, name: str, role: Role) -> torch.Tensor:
        """The fake tensor for a weight. One that is met again, as a tied weight is, gains a name."""
        if tensor.is_nested:
            # Its parts become constants when an operator meets them.
            return tensor
        if tensor.layout is not torch.strided and (array := parts_of(tensor)) is not None:
            return self._sparse_weight(tensor, array, name, role)
        if type(tensor) not in (torch.nn.Parameter, FakeTensor, torch.Tensor):
            if torch.nn.parameter.is_lazy(tensor):
                return self._lazy(tensor, role)
            if is_wrapper_subclass(tensor):
                made = rebuilt_subclass(tensor, lambda inner, key: self._weight(inner, f"{name}.{key}", role))
                setattr(made, PARAMETER_FLAG, role is Role.PARAMETER)
                return made
        if tensor.layout is not torch.strided or tensor.is_quantized:
            # The trace is undecided from the first operator that meets it.
            return tensor
        if (seen := self._weights.get(id(tensor))) is not None:
            if role in (Role.PARAMETER, Role.BUFFER) and name not in seen.input.names:
                seen.input.names.append(name)
            return seen.fake
        fake = wrap(self.add_view(name, role, self.recorder.own(self._outer_handle(tensor))))
        if tensor.requires_grad:
            fake.requires_grad_()
            self.inputs[-1].is_trainable = True
        if extras := vars(tensor):
            fake.__dict__ = {**extras, "_handle": fake._handle}
            note_if_packed(fake, self.recorder)
        if role is Role.PARAMETER:
            setattr(fake, PARAMETER_FLAG, True)
        self._weights[id(tensor)] = _Weight(tensor, fake, self.inputs[-1])
        return fake

    def _lazy(self, tensor: torch.Tensor, role: Role) -> torch.Tensor:
        """A lazy module's weight. Once its shape is known, it becomes a fake weight without data."""
        lazy: Any = type(tensor)(requires_grad=tensor.requires_grad, dtype=tensor.dtype)  # type: ignore[call-overload]

        def materialize(
            shape: Sequence[int], device: torch.device | None = None, dtype: torch.dtype | None = None
        ) -> None:
            device = device or getattr(tensor, LAZY_DEVICE, None)
            for module in self.modules.copies:
                for table in weight_tables(module):
                    for key in [key for key, held in table.items() if held is lazy]:
                        blank = torch.empty([int(size) for size in shape], dtype=dtype or lazy.dtype, device=device)
                        made = wrap(self.add(join(path_of(module), key), role, traced_layout(blank), None))
                        setattr(made, PARAMETER_FLAG, role is Role.PARAMETER)
                        table[key] = lazy.materialized = made.requires_grad_(lazy.requires_grad)
                        self.inputs[-1].is_trainable = lazy.requires_grad

        lazy.materialize = materialize
        return lazy  # type: ignore[no-any-return]

    def on_real_tensor(self, real: torch.Tensor) -> None:
        """Note a real tensor that the function closes over, and restore its `grad`, where autograd puts fake ones."""
        if real.requires_grad and real.is_leaf and id(real) not in self._real_leaves:
            self._real_leaves[id(real)] = real
            self._undo.callback(setattr, real, "grad", real.grad)
            self._undo.callback(real.requires_grad_)
        if isinstance(real, torch.nn.Parameter) and not isinstance(real, FakeTensor) and real.layout is torch.strided:
            self.recorder.label(wrap(real_handle(real)), PARAMETERS, "")

    def on_parameter(self, parameter: torch.Tensor) -> None:
        """Count a parameter that was made during the trace as one of the model's own."""
        self._new_parameters.add(parameter, self._name_of(parameter))
        note_if_packed(parameter, self.recorder)

    def on_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Arrange to put the optimizer back as it was, and label the gradients that it is about to read."""
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
            keep_optimizer(optimizer, self._undo)
        for group in optimizer.param_groups:
            # Eager makes a lazy layer's weight in place, so an optimizer that was built before has it.
            group["params"][:] = [vars(parameter).get("materialized", parameter) for parameter in group["params"]]
            for parameter in group["params"]:
                self._label(parameter.grad, GRADIENTS, f"{self._name_of(parameter)}:grad")

    def _label(self, item: object, kind: str, name: str) -> None:
        if isinstance(item, SparseTensor):
            for part in item.array.parts.values():
                self.recorder.label(part, kind, name)
        elif isinstance(item, torch.Tensor):
            self.recorder.label(local_shard(item), kind, name)

    def _name_of(self, parameter: torch.Tensor) -> str:
        if len(self._names) < len(self._weights):
            self._names = {id(weight.fake): weight.input.name for weight in self._weights.values()}
        return self._names.get(id(parameter)) or self._new_parameters.name_of(parameter)

    def on_backward_end(self) -> None:
        """Label the gradients that the backward pass has left on weights."""
        weights = [weight.fake for weight in (*self._weights.values(), *self._sparse_weights.values())]
        for leaf in (*weights, *self._real_leaves.values(), *self._new_parameters.alive.values()):
            if leaf.is_leaf:
                self._label(leaf.grad, GRADIENTS, f"{self._name_of(leaf)}:grad")


FRONTEND = Frontend("torch", TorchGraphBuilder, capture_modes)
