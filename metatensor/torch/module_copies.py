"""Structural copies of modules, so that a trace leaves no mark on the user's model."""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import filterfalse, repeat, starmap
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ..core.tape import ModuleCall, Value
from ..graph.graph import Role
from ..graph.structure import Rebuilder, join
from ..runtime.locations import ERROR_SCOPE, Scope
from ..torch_private import (
    BUFFER_TABLE,
    CALL_OVERRIDE,
    CHILD_TABLE,
    HOOK_TABLES,
    PARAMETER_TABLE,
    UNSAVED_BUFFERS,
    callback_of,
    plain_call_of,
)
from ..tracing.dispatch import Recorder
from .compiled.dynamo import compiled_call
from .engine.fake_tensor import FakeTensor
from .torchscript.modules import NativeTable, as_ordinary_module

_PLAIN = frozenset([int, float, bool, str, type(None)])
_STANDARD = frozenset([*vars(torch.nn.Module()), CALL_OVERRIDE])

# Makes the fake tensor for a weight, given its name and role.
FakeWeight = Callable[[torch.Tensor, str, Role], torch.Tensor]


# The attribute of a lazy layer's weight that says on which device it will be made.
LAZY_DEVICE = "modelled_device"


def weight_tables(module: torch.nn.Module) -> tuple[dict[str, torch.Tensor | None], ...]:
    """The dicts that hold a module's own parameters and buffers. Writing to them skips its checks and hooks."""
    tables: Any = getattr(module, PARAMETER_TABLE), getattr(module, BUFFER_TABLE)
    return tuple(map(NativeTable, tables) if isinstance(module, torch.jit.ScriptModule) else tables)  # type: ignore[arg-type]


def path_of(copy: torch.nn.Module) -> str:
    """Where in the model a module's copy lies, such as `layers.0`."""
    call: _ScopedCall = vars(copy)[CALL_OVERRIDE]
    return call.scope.path


class ModuleCopier:
    """Copies modules with fake weights and without running a constructor. The copies record their calls."""

    def __init__(self, recorder: Recorder, rebuild: Rebuilder, weight: FakeWeight, is_threaded: bool) -> None:
        self.calls: list[ModuleCall] = []
        self.types: dict[str, str] = {}
        self.copies: list[torch.nn.Module] = []
        # The copies' hooks, and their attributes that are not plain. The originals may share these.
        self.attributes: list[object] = []
        # Each table of the user's that holds hooks, after the attributes of the copy and its name among them.
        self._hooks: list[tuple[dict[str, Any], str, dict[int, object]]] = []
        self._is_threaded = is_threaded
        self._recorder, self._rebuild, self._weight = recorder, rebuild, weight

    def copy(self, module: torch.nn.Module, path: str) -> torch.nn.Module:
        """Copy a module and all below it.

        Parameters and buffers come first, so that caches which hold them get the same fakes.
        """
        first, first_hook = len(self.copies), len(self._hooks)
        made = self._shell(module, path)
        shells = self.copies[first:]
        for shell in shells:
            state = vars(shell)
            for name in list(filterfalse(_STANDARD.__contains__, state)):
                item = state[name]
                if type(item) not in _PLAIN and not (type(item) is tuple and _PLAIN.issuperset(map(type, item))):
                    state[name] = self._attribute(item, join(path_of(shell), name))
        for state, name, table in self._hooks[first_hook:]:
            state[name].update({key: self._rebuild(hook) for key, hook in table.items()})
            self.attributes += state[name].values()
        return made

    @property
    def hook_tables(self) -> list[dict[int, object]]:
        """The user's tables that hold hooks."""
        return [table for _, _, table in self._hooks]

    def handle(self, original: RemovableHandle) -> RemovableHandle:
        """A handle that removes a hook from the copy, as a lazy module does when it is first called."""

        def to_copy(reference: weakref.ref[Any]) -> weakref.ref[Any]:
            _, table = self._rebuild.done.get(id(reference()), (None, OrderedDict()))
            return weakref.ref(table)

        made = object.__new__(RemovableHandle)
        made.id, made.hooks_dict_ref = original.id, to_copy(original.hooks_dict_ref)
        made.extra_dict_ref = tuple(map(to_copy, original.extra_dict_ref))
        return made

    def _attribute(self, item: Any, path: str) -> Any:
        """What holds no tensor is shared with the original, and put back afterwards."""
        rebuilt = self._rebuild(item, path)
        if self._is_threaded:
            # Another thread may use the model meanwhile.
            rebuilt = self._rebuild.containers(rebuilt)
        self.attributes.append(rebuilt)
        return rebuilt

    def _shell(self, module: torch.nn.Module, path: str) -> torch.nn.Module:
        seen = self._rebuild.done.get(id(module))
        if seen is not None:
            # A shared module's weights have a name under each path.
            for name, tensor in module.state_dict(keep_vars=True).items():
                if isinstance(tensor, torch.Tensor):
                    self._weight(tensor, join(path, name), Role.BUFFER)
            _, earlier = seen
            assert isinstance(earlier, torch.nn.Module)
            return earlier
        original = module
        if isinstance(module, torch.jit.ScriptModule):
            module = as_ordinary_module(module)
        shell = object.__new__(type(module))
        self._rebuild.done[id(original)] = original, shell
        self.copies.append(shell)
        state, prefix = vars(module).copy(), f"{path}." if path else ""
        object.__setattr__(shell, "__dict__", state)
        scope = Scope(path, type(module).__name__)
        self.types[path] = scope.type_name
        compiled = state.get(CALL_OVERRIDE)
        call = (_ScopedCall if compiled is None else CompiledCall)(shell, scope, self._recorder, self.calls)
        if isinstance(call, CompiledCall):
            call.callback = callback_of(compiled)
        state[CALL_OVERRIDE] = call
        state[UNSAVED_BUFFERS] = set(state[UNSAVED_BUFFERS])
        has_hooks = any(map(state.get, HOOK_TABLES))
        # Making these tables is the larger part of copying a module, so the loop is left to C.
        state.update(zip(HOOK_TABLES, starmap(OrderedDict, repeat(()))))
        for name in HOOK_TABLES if has_hooks else ():
            if table := vars(module).get(name):
                self._rebuild.done[id(table)] = table, state[name]
                self._hooks.append((state, name, table))
        parameters, buffers, children = state[PARAMETER_TABLE], state[BUFFER_TABLE], state[CHILD_TABLE]
        state[PARAMETER_TABLE] = self._weights(parameters, prefix, Role.PARAMETER) if parameters else {}
        state[BUFFER_TABLE] = self._weights(buffers, prefix, Role.BUFFER) if buffers else {}
        own = state[CHILD_TABLE] = {}
        for name, each in children.items():
            own[name] = None if each is None else self._shell(each, prefix + name)
        return shell

    def _weights(
        self, table: Mapping[str, torch.Tensor | None], prefix: str, role: Role
    ) -> dict[str, torch.Tensor | None]:
        return {name: None if each is None else self._weight(each, prefix + name, role) for name, each in table.items()}


class _ScopedCall:
    """Stands where `torch.compile` would put its callable: cheaper than hooks, and the model cannot tell."""

    __slots__ = ("calls", "module", "recorder", "scope")

    def __init__(self, module: torch.nn.Module, scope: Scope, recorder: Recorder, calls: list[ModuleCall]) -> None:
        self.module, self.scope, self.recorder, self.calls = module, scope, recorder, calls

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        outer, call = recorder.scope, ModuleCall(self.scope, recorder.module_call)
        recorder.scope, recorder.module_call = self.scope, call
        self.calls.append(call)
        try:
            result = plain_call_of(self.module)(*args, **kwargs)
        except Exception as error:
            vars(error).setdefault(ERROR_SCOPE, self.scope)
            raise
        finally:
            recorder.scope, recorder.module_call = outer, call.caller
        call.output = _first_tensor(result)
        return result


class CompiledCall(_ScopedCall):
    """For a module after `module.compile()`. Its frame on the stack says that the code inside would be compiled."""

    __slots__ = ("callback",)
    # Dynamo's, which tells how the module was compiled.
    callback: object

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with compiled_call(sys._getframe(), self.callback):
            return super().__call__(*args, **kwargs)


def _first_tensor(result: object) -> Value | None:
    if type(result) is FakeTensor:
        return result._handle.value
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, tuple | list):
        for part in result:
            if (found := _first_tensor(part)) is not None:
                return found
    return None
