"""Finding an executor by its name: a built-in one, or one that a package adds through an entry point."""

from __future__ import annotations

from contextlib import suppress

from ..runtime.errors import RunError
from .protocol import Executor

ENTRY_POINT_GROUP = "metatensor.executors"


def numpy_executor_class() -> type[Executor]:
    from .numpy.executor import NumpyExecutor

    return NumpyExecutor


def torch_executor_class() -> type[Executor]:
    from .torch import TorchExecutor

    return TorchExecutor


_BUILT_IN = {"numpy": numpy_executor_class, "torch": torch_executor_class}


def executor_names() -> list[str]:
    """The names of all executors. The built-in ones come first, whether their libraries are there or not."""
    from importlib.metadata import entry_points

    return list(dict.fromkeys([*_BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]))


def find_executor(choice: str | Executor) -> Executor:
    """The executor with this name, or the one that was given."""
    if isinstance(choice, Executor):
        return choice
    if choice in _BUILT_IN:
        try:
            executor_class = _BUILT_IN[choice]()
        except ModuleNotFoundError as error:
            raise RunError(f"the {choice} executor needs {error.name}, which is not installed") from error
        return executor_class()
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP, name=str(choice)):
        installed: Executor = entry.load()()
        return installed
    raise RunError(f"there is no executor named {choice!r}; the choices are: {', '.join(executor_names())}")


def installed_executors() -> dict[str, Executor]:
    """The executors whose libraries are installed, by name."""
    found = {}
    for name in executor_names():
        with suppress(RunError, ImportError):
            found[name] = find_executor(name)
    return found
