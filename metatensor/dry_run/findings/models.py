"""Finding the script's models as it calls them, and saying what their tensors are for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from ... import torch_private
from ...analysis.memory.remedies import ModelCall
from ...core.memory_annotations import BUFFERS, GRADIENTS, INPUTS, PARAMETERS, STATE
from ...graph.structure import join
from ...runtime.errors import own_work
from ...runtime.locations import ERROR_SCOPE, Scope
from ...runtime.patching import replace
from ...torch.engine.conversion import traced_layout
from ...torch.engine.fake_tensor import FakeTensor
from ...torch.trace.packed_parameters import note_if_packed
from ...torch_private import local_shard
from ..tensors.host import HostTensors, is_real
from ..tensors.recorder import ScriptRecorder

Module = torch.nn.Module


class Batch(NamedTuple):
    """The tensors with which a model was called, by argument."""

    model: str
    tensors: tuple[tuple[str, str], ...]
    with_gradients: bool
    # The length of the first tensor.
    rows: int


class Models:
    """Gives each call its module, and labels weights, gradients and state. It is the run's `TraceObserver`."""

    def __init__(self, recorder: ScriptRecorder, host: HostTensors) -> None:
        self._recorder, self._host = recorder, host
        # Modules go by identity. The `==` of a torchmetrics metric builds a new module, and its hash changes.
        self._known: WeakValueDictionary[int, Module] = WeakValueDictionary()
        self._scopes = WeakIdKeyDictionary()
        # Those that were called from outside any model, by `id`.
        self._called: WeakValueDictionary[int, Module] = WeakValueDictionary()
        self._names: dict[int, str] = {}
        # The `id` of each weight that an optimizer has stepped.
        self._trained: set[int] = set()
        self.calls: list[ModelCall] = []
        self.batches: Counter[Batch] = Counter()
        self.parameter_count = 0
        # Hears of each call of a whole model before it runs, with whether it could be trained on.
        self.before_call: Callable[[bool], None] = lambda trains: None
        # Hears of each other call once it has returned.
        self.after_inference: Callable[[Module], None] = lambda model: None

    def install(self) -> None:
        register_module_module_registration_hook(lambda parent, *_: self._note(parent))
        replace(Module, "__call__", self._call)

    def _note(self, module: Module) -> None:
        if type(module).__hash__ is not None:
            self._known[id(module)] = module

    def _call(self, original: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        with own_work():
            outer, scope = recorder.scope, self._scope_of(module)
        if scope is None:
            return original(module, *args, **kwargs)
        is_inference = False
        if outer is None and torch_private.backward_task_id() < 0:
            with own_work():
                is_inference = not _could_train(module)
                self.before_call(not is_inference)
                self.calls.append(ModelCall(len(recorder.tape), _builds_graph(module)))
                self._note_batch(module, scope, dict(enumerate(args)) | kwargs)
        recorder.scope = scope
        try:
            result = original(module, *args, **kwargs)
        except Exception as error:
            vars(error).setdefault(ERROR_SCOPE, scope)
            raise
        finally:
            recorder.scope = outer
        if is_inference:
            self.after_inference(module)
        return result

    def _scope_of(self, module: Module) -> Scope | None:
        """None for a module that is no part of a model, such as a transform of images or a loss."""
        if type(module).__hash__ is None:
            # PyTorch cannot list the parameters of such a module.
            return None
        if self._recorder.scope is None and not _has_parameters(module):
            return None
        is_new = self._recorder.scope is None and id(module) not in self._called
        if is_new or (module not in self._scopes and _has_parameters(module)):
            self._called[id(module)] = module
            self._note(module)
            if module not in self._scopes or torch_private.backward_task_id() < 0:
                self.name_all()
        scope: Scope | None = self._scopes.get(module)
        return scope

    def _note_batch(self, module: Module, scope: Scope, arguments: dict[Any, Any]) -> None:
        tensors = [(name, tensor) for name, tensor in _tensors_in(arguments, "") if tensor.layout is torch.strided]
        for _, tensor in tensors:
            if (
                isinstance(tensor, FakeTensor)
                and not tensor.requires_grad
                and tensor._handle.value.storage not in self._recorder.memory.labels
            ):
                self._recorder.label(tensor, INPUTS, "")
        shown = tuple((name, repr(traced_layout(tensor))) for name, tensor in tensors)
        rows = next((len(tensor) for _, tensor in tensors if tensor.ndim), 0)
        self.batches[Batch(scope.path or scope.type_name, shown, torch.is_grad_enabled(), rows)] += 1

    def _roots(self) -> list[Module]:
        """The modules with parameters that are part of no other, from the largest."""
        known = [module for module in self._known.values() if hasattr(module, torch_private.CHILD_TABLE)]
        children = {id(child) for module in known for child in module.children()}
        roots = [module for module in known if id(module) not in children and _has_parameters(module)]
        return sorted(roots, key=lambda root: (-_count_of(root), type(root).__name__))

    def name_all(self) -> None:
        """Name the modules and weights by their paths. Where there are several models, those start with the class."""
        roots, seen, count = self._roots(), Counter[str](), 0
        # A layer that only served as the pattern for copies is no model.
        used = [root for root in roots if self._is_used(root)]
        self._names, copies = {}, self._weights_of_copies(used)
        for root in roots:
            kind = _class_name(root)
            seen[kind] += 1
            prefix = "" if used == [root] else kind + (f"#{seen[kind]}" if seen[kind] > 1 else "")
            for path, module in root.named_modules(prefix=prefix):
                self._scopes.setdefault(module, Scope(path, _class_name(module))).path = path
            for name, buffer in root.named_buffers(prefix=prefix):
                self.label(buffer, BUFFERS, name)
            for name, parameter in root.named_parameters(prefix=prefix):
                if id(parameter) not in self._names and not torch.nn.parameter.is_lazy(parameter):
                    self._names[id(parameter)] = name
                    self.label(parameter, PARAMETERS, name)
                    count += self._logical_count(parameter) if root in used and id(parameter) not in copies else 0
        self.parameter_count = count or self.parameter_count

    def _weights_of_copies(self, roots: list[Module]) -> set[int]:
        """The `id` of each weight in an untrained copy of a model that is trained, such as its moving average."""
        trained = {_shapes_of(model) for model in list(self._called.values()) if self._is_trained(model)}
        if not trained:
            return set()
        untrained = [module for root in roots for module in root.modules() if not self._is_trained(module)]
        return {id(weight) for module in untrained if _shapes_of(module) in trained for weight in module.parameters()}

    def _is_trained(self, module: Module) -> bool:
        return not self._trained.isdisjoint(map(id, module.parameters()))

    def _is_used(self, root: Module) -> bool:
        return any(weight.is_cuda for weight in root.parameters()) or any(
            id(module) in self._called for module in root.modules()
        )

    def _logical_count(self, parameter: torch.Tensor) -> int:
        # Under DeepSpeed's ZeRO 3, a parameter is empty between its uses.
        count: int = getattr(parameter, "ds_numel", parameter.numel())
        if not isinstance(parameter, FakeTensor):
            return count
        return self._recorder.memory.logical_counts.get(parameter._handle.value.storage, count)

    def label(self, tensor: object, kind: str, name: str) -> None:
        """Say what a tensor is for, be it real, fake or sharded."""
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor):
            shard = local_shard(tensor)
            self._recorder.label(self._host.fake_of(shard) if is_real(shard) else shard, kind, name)

    def on_real_tensor(self, real: torch.Tensor) -> None:
        pass

    def on_parameter(self, parameter: torch.Tensor) -> None:
        self.label(parameter, PARAMETERS, self._names.get(id(parameter), ""))
        note_if_packed(parameter, self._recorder)
        if isinstance(parameter, FakeTensor):
            self._recorder.contents.note_host_data(parameter._handle.value, None)

    def on_backward_end(self) -> None:
        for root in self._roots():
            for parameter in root.parameters():
                self._label_gradient(parameter)

    def on_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self._trained.add(id(parameter))
                if id(parameter) not in self._names:
                    # No module holds it.
                    self.label(parameter, PARAMETERS, "")
                self._label_gradient(parameter)

    def _label_gradient(self, parameter: torch.Tensor) -> None:
        if not torch.nn.parameter.is_lazy(parameter) and parameter.is_leaf:
            self.label(parameter.grad, GRADIENTS, f"{self._names.get(id(parameter), '')}:grad")

    def label_state(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter, state in optimizer.state.items():
            if not isinstance(state, dict):
                continue
            for key, item in state.items():
                for tensor in item if isinstance(item, list) else [item]:
                    if isinstance(tensor, torch.Tensor) and tensor.ndim:
                        self.label(tensor, STATE, f"{self._names.get(id(parameter), '')}:{key}")


def _could_train(module: Module) -> bool:
    return module.training and _builds_graph(module)


def _builds_graph(module: Module) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters())


def _class_name(module: Module) -> str:
    return type(torch_private.uncompiled(module)).__name__


def _shapes_of(module: Module) -> tuple[torch.Size, ...]:
    return tuple(weight.shape for weight in module.parameters() if not torch.nn.parameter.is_lazy(weight))


def _count_of(module: Module) -> int:
    return sum(shape.numel() for shape in _shapes_of(module))


def _has_parameters(module: Module) -> bool:
    return next(module.parameters(), None) is not None


def _tensors_in(item: object, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Those among a call's arguments. Of a long list, only the first few."""
    if isinstance(item, torch.Tensor):
        yield path, item
    elif isinstance(item, dict):
        for key, part in item.items():
            yield from _tensors_in(part, join(path, key) if isinstance(key, str) else path)
    elif isinstance(item, list | tuple):
        for part in item[:4]:
            yield from _tensors_in(part, path)
