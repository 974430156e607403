"""Replacing other libraries' functions for good. The script's process ends with its run, so nothing is put back."""

from __future__ import annotations

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..runtime.errors import own_work
from ..tracing.blame import note_if_accident

# These hold the real file functions, which Python's own imports use.
_OF_IMPORTS = ("posix", "_io", "importlib", "_frozen_importlib", "zipimport")


def replace(owner: object, name: str, function: Callable[..., Any]) -> None:
    """Put `function` in the place of `owner.name`. It gets the original first, and then the call's arguments."""
    declared = inspect.getattr_static(owner, name, None)
    original = declared.__func__ if isinstance(declared, classmethod | staticmethod) else getattr(owner, name)

    @wraps(original, updated=())
    def replaced(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(original, *args, **kwargs)
        except Exception as error:
            note_if_accident(error)
            raise

    setattr(owner, name, type(declared)(replaced) if isinstance(declared, classmethod | staticmethod) else replaced)


def answer_with(owner: object, name: str, answer: object) -> None:
    """Make `owner.name` return `answer`, whatever it is given."""
    replace(owner, name, lambda original, *_, **__: answer)


def update_aliases(originals: dict[int, object], modules: Sequence[object]) -> None:
    """Follow `from a import b` in these modules. `originals` has each replacement by the `id` of what it replaced."""
    for names in [vars(each) for each in modules if isinstance(each, ModuleType)]:
        names.update({name: originals[id(item)] for name, item in list(names.items()) if id(item) in originals})


def replace_builtins(pairs: Sequence[tuple[Callable[..., Any], Callable[..., Any]]]) -> None:
    """As `replace`, for pairs of a function such as `open` and its replacement, wherever that was imported to."""
    replaced = {id(original): _Unbound(original, function) for original, function in pairs}
    for supported in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids:
        supported.update([replaced[id(original)] for original in supported if id(original) in replaced])
    update_aliases(dict(replaced), [module for name, module in sys.modules.items() if not name.startswith(_OF_IMPORTS)])


class _Unbound:
    """A function that stays unbound as a class's attribute, as the built-in that it replaces does."""

    def __init__(self, original: Callable[..., Any], function: Callable[..., Any]) -> None:
        wraps(original, updated=())(self)
        self._function = partial(function, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])


class _ImportWatcher:
    """A finder that lets the others find a module, and calls back once that has run."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], None]]] = {}
        self._looking_for: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._looking_for:
            return None
        self._looking_for.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._looking_for.remove(name)
        if spec is not None and spec.loader is not None:
            replace(spec.loader, "exec_module", self._run_and_call_back)
        return spec

    def _run_and_call_back(self, exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
        exec_module(module)
        for callback in self.waiting.pop(module.__name__, ()):
            with own_work():
                callback(sys.modules[module.__name__])


_watcher = _ImportWatcher()


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Call back with a module as soon as it is there. Nothing is imported for this."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.waiting.setdefault(name, []).append(callback)
