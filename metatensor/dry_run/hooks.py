"""Reaching what a patch of one name does not: modules that are imported later, and aliases from `from a import b`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from types import ModuleType
from typing import Any

from ..runtime.errors import own_work

# These hold the real file functions, which Python's own imports use.
_OF_IMPORTS = ("posix", "_io", "importlib", "_frozen_importlib", "zipimport")


def update_aliases(originals: dict[int, object], modules: Sequence[object]) -> None:
    """Follow `from a import b` in these modules. `originals` has each replacement by the `id` of what it replaced."""
    for names in [vars(module) for module in modules if isinstance(module, ModuleType)]:
        names.update({name: originals[id(item)] for name, item in list(names.items()) if id(item) in originals})


def replace_builtins(pairs: Sequence[tuple[Callable[..., Any], Callable[..., Any]]]) -> None:
    """Replace functions such as `open` under all their names. Each is paired with a function, as for `Patch`."""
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


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Call back with a module as soon as it is there. Nothing is imported for this."""
    import wrapt

    def call_back(module: ModuleType) -> None:
        with own_work():
            # A module may have put another object in its place.
            callback(sys.modules.get(name, module))

    wrapt.register_post_import_hook(call_back, name)
