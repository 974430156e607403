"""Structural copies of modules, so that a trace leaves no mark on the user's model."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from ..core.dispatch import Recorder
from ..core.graph import Value
from ..core.places import Scope
from ..program.program import ModuleCall, Role
from ..program.structure import Rebuilder, join
from .fake_tensor import FakeTensor

_PLAIN = frozenset([int, float, bool, str, type(None)])
_CONTAINERS = frozenset([dict, OrderedDict, list, set])
_TENSOR_TABLES = {"_parameters": Role.PARAMETER, "_buffers": Role.BUFFER}
_ALREADY_COPIED = frozenset([*_TENSOR_TABLES, "_modules", "_compiled_call_impl"])


class ModuleCopier:
    def __init__(
        self, recorder: Recorder, rebuild: Rebuilder, weight: Callable[[torch.Tensor, str, Role], Any]
    ) -> None:
        self.calls: list[ModuleCall] = []
        self.copies: list[torch.nn.Module] = []
        self._recorder, self._rebuild, self._weight = recorder, rebuild, weight

    def copy(self, module: torch.nn.Module, path: str) -> torch.nn.Module:
        """Parameters and buffers come first, so that caches which hold them get the same fakes."""
        first = len(self.copies)
        made = self._shell(module, path)
        for shell in self.copies[first:]:
            state = vars(shell)
            own_path = state["_compiled_call_impl"].scope.path
            for name, item in state.items():
                kind = type(item)
                if kind in _CONTAINERS and not item:
                    state[name] = kind()
                elif (
                    kind not in _PLAIN
                    and name not in _ALREADY_COPIED
                    and not (kind is tuple and _PLAIN.issuperset(map(type, item)))
                ):
                    rebuilt = self._rebuild(item, join(own_path, name))
                    state[name] = item.copy() if rebuilt is item and kind in _CONTAINERS else rebuilt
        return made

    def _shell(self, module: torch.nn.Module, path: str) -> torch.nn.Module:
        seen = self._rebuild.done.get(id(module))
        if seen is not None:
            # A shared module's weights have a name under each path.
            for name, tensor in module.state_dict(keep_vars=True).items():
                if isinstance(tensor, torch.Tensor):
                    self._weight(tensor, join(path, name), Role.BUFFER)
            return seen[1]  # type: ignore[no-any-return]
        shell = object.__new__(type(module))
        self._rebuild.done[id(module)] = module, shell
        self.copies.append(shell)
        state = vars(shell)
        state.update(vars(module))
        state["_compiled_call_impl"] = _ScopedCall(
            shell, Scope(path, type(module).__name__), self._recorder, self.calls
        )
        for table, role in _TENSOR_TABLES.items():
            tensors = state[table].items()
            state[table] = {
                name: None if each is None else self._weight(each, join(path, name), role) for name, each in tensors
            }
        children = state["_modules"].items()
        state["_modules"] = {
            name: None if each is None else self._shell(each, join(path, name)) for name, each in children
        }
        return shell


class _ScopedCall:
    """Stands where `torch.compile` would put its callable: cheaper than hooks, and the model cannot tell."""

    __slots__ = ("calls", "module", "recorder", "scope")

    def __init__(self, module: torch.nn.Module, scope: Scope, recorder: Recorder, calls: list[ModuleCall]) -> None:
        self.module, self.scope, self.recorder, self.calls = module, scope, recorder, calls

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorder, tape = self.recorder, self.recorder.tape
        assert tape is not None
        outer, recorder.scope, start = recorder.scope, self.scope, len(tape)
        try:
            result = self.module._call_impl(*args, **kwargs)
        except Exception as error:
            vars(error).setdefault("_metatensor_scope", self.scope)
            raise
        finally:
            recorder.scope = outer
        self.calls.append(ModuleCall(self.scope, start, len(tape), _first_tensor(result)))
        return result


def _first_tensor(result: Any) -> Value | None:
    if type(result) is FakeTensor:
        return result._handle.value
    parts = result.values() if isinstance(result, dict) else result if isinstance(result, tuple | list) else ()
    return next((found for part in parts if (found := _first_tensor(part)) is not None), None)
