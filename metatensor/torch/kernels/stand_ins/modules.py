"""The object that an import gets in the place of a module."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

from ....symbolic import UndecidedError


class StandIn(ModuleType):
    """A module with the given exports. Any other name is the installed package's, or can be imported but not used."""

    def __init__(self, name: str, exports: Any) -> None:
        super().__init__(name)
        self._exports = exports

    def __getattr__(self, name: str) -> Any:
        if name in self._exports:
            return self._exports[name]
        if name.startswith("__"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        installed = self._installed(name)
        if installed is None or isinstance(installed, ModuleType):
            installed = vars(self)[name] = StandIn(f"{self.__name__}.{name}", self._exports)
        return installed

    def _installed(self, name: str) -> object:
        try:
            is_there = find_spec(self.__name__.partition(".")[0]) is not None
            return getattr(import_module(self.__name__), name, None) if is_there else None
        except (ImportError, OSError):
            return None

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise UndecidedError(f"{self.__name__} cannot run on this machine, and is not modelled")

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        """A class may derive from a name that is not modelled, and is refused when it is used."""
        return (type(self.__name__, (), {"__new__": self.__call__}),)
