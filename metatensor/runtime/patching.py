"""Patches: replacing other libraries' functions, for the length of a trace or for the rest of the process.

A patch is global, while traces nest and run in several threads. So each front end has one `Patcher`, which counts its
users. Two front ends may patch the same name, as both do `math.sqrt`: their replacements then wrap one another, and the
chain is built again from the original whenever either leaves.

A dry run's process ends with its script, so there `replace` applies a patch for good.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from operator import setitem
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from .errors import own_work
from .tracebacks import note_if_our_bug

Function = Callable[..., Any]
# Makes a replacement from a patch's function and the original.
Intercept = Callable[[Function, Function], Function]
# Makes a global change other than a patch, and leaves on the stack what undoes it.
Setup = Callable[[ExitStack], None]

_ABSENT = object()
_METHOD_DESCRIPTORS = (classmethod, staticmethod)
# Reentrant, because a setup may ask for an original, and an abandoned block ends whenever it is collected.
_lock = threading.RLock()
_slots: dict[tuple[int, str], _Slot] = {}


class Patch(NamedTuple):
    """Says what takes the place of `owner.name`. The owner is a module, a class, an object, or a dict of globals."""

    owner: object
    name: str
    # Called as `function(original, *args, **kwargs)`. The original may be another patch's replacement.
    function: Function
    is_factory: bool = False

    @classmethod
    def made_by(cls, owner: object, name: str, make: Callable[[Any], object]) -> Patch:
        """Declare a patch whose replacement is `make(original)`. The original of a new name is None."""
        return cls(owner, name, make, is_factory=True)

    @classmethod
    def fixed(cls, owner: object, name: str, replacement: object) -> Patch:
        """Declare a patch whose replacement is this very object."""
        return cls.made_by(owner, name, lambda original: replacement)

    def replacement(self, original: Any, intercept: Intercept) -> object:
        """Make the object that takes the original's place."""
        if self.is_factory:
            return self.function(original)
        if isinstance(original, _METHOD_DESCRIPTORS):
            return type(original)(intercept(self.function, original.__func__))
        return intercept(self.function, original)


def interceptor(function: Function, original: Function, is_active: Callable[[], bool] | None = None) -> Function:
    """Make a function that looks like the original, and passes its calls to `function` while `is_active()` holds."""

    @wraps(original, updated=("__dict__",) if isinstance(original, FunctionType) else ())
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if is_active is not None and not is_active():
            return original(*args, **kwargs)
        try:
            return function(original, *args, **kwargs)
        except Exception as error:
            note_if_our_bug(error)
            raise

    return intercepted


_INTERCEPTOR_CODE = interceptor(print, print).__code__


def is_interceptor(function: object) -> bool:
    """Whether `interceptor` made this function or method. Its original is then its `__wrapped__`."""
    return getattr(function, "__code__", None) is _INTERCEPTOR_CODE


def caller_of_patch() -> FrameType:
    """Return the frame that called the patched function. For use by a patch's `function`, at any depth."""
    frame: Any = sys._getframe(1)
    while frame.f_code is not _INTERCEPTOR_CODE:
        frame = frame.f_back
    return true_caller(frame.f_back or frame)


def true_caller(caller: FrameType) -> FrameType:
    """Skip the frames of modules that only pass a model's calls on."""
    while caller.f_globals.get("_PASSES_CALLS_ON") and caller.f_back is not None:
        caller = caller.f_back
    return caller


def instead(function: Function) -> Function:
    """Adapt a function that has no use for the original to the convention of `Patch`."""
    return lambda original, *args, **kwargs: function(*args, **kwargs)


def replace(owner: object, name: str, function: Function) -> None:
    """Apply `Patch(owner, name, function)` for the rest of the process."""
    original = _method_descriptor(owner, name) or getattr(owner, name)
    setattr(owner, name, Patch(owner, name, function).replacement(original, interceptor))


def answer_with(owner: object, name: str, answer: object) -> None:
    """Make `owner.name` return `answer` for the rest of the process, whatever it is given."""
    replace(owner, name, lambda original, *_, **__: answer)


def _method_descriptor(owner: object, name: str) -> object | None:
    """Return the `classmethod` or `staticmethod` that a class has or inherits under this name, if any."""
    for base in owner.__mro__ if isinstance(owner, type) else ():
        if name in vars(base):
            return found if isinstance(found := vars(base)[name], _METHOD_DESCRIPTORS) else None
    return None


class Patcher:
    """One front end's global changes. Its first user in any thread makes them, and the last one undoes them.

    `intercept` makes the replacement for a patch's function. With it, a front end leaves other threads' calls alone.
    """

    def __init__(
        self, patches: Iterable[Patch] = (), setup: Setup | None = None, intercept: Intercept = interceptor
    ) -> None:
        self._patches, self._setup, self.intercept = list(patches), setup, intercept
        self._users: set[object] = set()
        self._is_installed = False
        self._slots: list[_Slot] = []
        self._setups_done: set[Setup] = set()
        self._undo = ExitStack()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Keep the changes in force within the block. Blocks may overlap in any order."""
        user = object()
        try:
            self._acquire(user)
            yield
        finally:
            try:
                self._release(user)
            except BaseException:
                # Such as a KeyboardInterrupt halfway through. Releasing again takes up where that left off.
                self._release(user)
                raise

    def add(self, patches: Iterable[Patch]) -> None:
        """Apply more patches until the last user leaves. Without a user, do nothing."""
        with _lock, own_work():
            if not self._users:
                return
            for patch in patches:
                key = id(patch.owner), patch.name
                slot = _slots.get(key) or _Slot(key, patch.owner, patch.name)
                # Noted before anything changes, so that an interruption leaves no change unaccounted for.
                self._slots.append(slot)
                slot.cover(self, patch)

    def add_setup(self, setup: Setup) -> None:
        """Run a setup once for the present users, to be undone when the last leaves. Without a user, do nothing."""
        with _lock:
            if self._users and setup not in self._setups_done:
                with own_work():
                    setup(self._undo)
                self._setups_done.add(setup)

    def _acquire(self, user: object) -> None:
        with _lock:
            self._users.add(user)
            if not self._is_installed:
                # Another thread may have been interrupted while it installed.
                self._restore()
                self.add(self._patches)
                if self._setup is not None:
                    self.add_setup(self._setup)
                self._is_installed = True

    def _release(self, user: object) -> None:
        with _lock, own_work():
            self._users.discard(user)
            if not self._users:
                self._restore()

    def _restore(self) -> None:
        """Undo all changes. Setups are undone first, while the patches are still in place."""
        self._is_installed = False
        self._setups_done.clear()
        self._undo.close()
        while self._slots:
            self._slots[-1].uncover(self)
            self._slots.pop()


def unpatched(owner: object, name: str) -> Any:
    """Return an attribute as it is without any trace's patch."""
    with _lock:
        slot = _slots.get((id(owner), name))
        return getattr(owner, name) if slot is None else slot.original


def replacements_by_id(patches: Iterable[Patch], intercept: Intercept) -> dict[int, object]:
    """Map the `id` of each original to its replacement, for code that got hold of the original before the trace."""
    pairs = [(patch, unpatched(patch.owner, patch.name)) for patch in patches]
    return {id(original): patch.replacement(original, intercept) for patch, original in pairs}


class _Slot:
    """A patched name: what was there, and what covers it now. Its methods may be repeated without harm."""

    __slots__ = ("descriptor", "key", "layers", "name", "original", "own", "owner", "write")

    def __init__(self, key: tuple[int, str], owner: object, name: str) -> None:
        self.key, self.owner, self.name = key, owner, name
        self.descriptor = _method_descriptor(owner, name)
        self.layers: dict[Patcher, Patch] = {}
        self.write: Callable[[Any, str, object], None]
        # `own` is the owner's own entry. An inherited attribute has none, and must not get one by being restored.
        if isinstance(owner, dict):
            self.original, self.own, self.write = owner.get(name), owner.get(name, _ABSENT), setitem
        else:
            self.original, self.own, self.write = getattr(owner, name, None), vars(owner).get(name, _ABSENT), setattr

    def cover(self, patcher: Patcher, patch: Patch) -> None:
        _slots[self.key] = self
        self.layers[patcher] = patch
        self._write_replacement()

    def uncover(self, patcher: Patcher) -> None:
        self.layers.pop(patcher, None)
        if self.layers:
            self._write_replacement()
        elif _slots.get(self.key) is self:
            if self.own is not _ABSENT:
                self.write(self.owner, self.name, self.own)
            elif isinstance(self.owner, dict):
                self.owner.pop(self.name, None)
            elif self.name in vars(self.owner):
                delattr(self.owner, self.name)
            del _slots[self.key]

    def _write_replacement(self) -> None:
        value = self.descriptor or self.original
        for patcher, patch in self.layers.items():
            value = patch.replacement(value, patcher.intercept)
        self.write(self.owner, self.name, value)
