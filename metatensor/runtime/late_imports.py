"""Acting on a module as soon as it is imported, so that a trace need not import it just in case."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class LateImport:
    """A module that may be imported later. This is a finder for `sys.meta_path`, which leaves all others alone."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._actions: list[Callable[[ModuleType], None]] = []
        self._is_searching = False

    @contextmanager
    def calling(self, action: Callable[[ModuleType], None]) -> Iterator[None]:
        """Call `action` with the module: at once if it is loaded, or else when an import within the block loads it."""
        if sys.modules.get(self._name) is not None:
            # This waits for another thread that is still importing it.
            action(importlib.import_module(self._name))
            yield
            return
        if sys.meta_path[0] is not self:
            # It stays, since taking it out would make an import in another thread skip a finder.
            sys.meta_path.insert(0, self)
        self._actions.append(action)
        try:
            yield
        finally:
            self._actions.remove(action)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Find the module as the other finders do, and have its loader call the actions."""
        if name != self._name or not self._actions or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._actions)  # type: ignore[assignment]
        return spec


class _Loader:
    """Loads a module by its own loader, which takes its place again, and then calls the actions that still wait."""

    def __init__(self, loader: Any, actions: list[Callable[[ModuleType], None]]) -> None:
        self._loader, self._actions = loader, actions

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        module: ModuleType | None = self._loader.create_module(spec)
        return module

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in self._actions.copy():
            action(module)
