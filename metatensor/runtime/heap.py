"""Searching the heap for the functions that run some code, also after `gc.freeze()` has hidden them."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Collection
from types import CodeType, FunctionType


class Heap:
    """The collector finds what refers to an object, but not among frozen ones. So frozen functions are indexed."""

    def __init__(self) -> None:
        # By the file and the line of their code, which hooks leave as they are.
        self._frozen: dict[tuple[str, int], list[weakref.ref[FunctionType]]] = {}
        # A list that is younger than the index. Once the collector no longer finds it, there was another freeze.
        self._marker: list[object] | None = None

    def functions_near(self, codes: Collection[CodeType]) -> list[FunctionType]:
        """All functions that have one of these as their code, and perhaps others of the same lines."""
        referrers = gc.get_referrers(*codes, *self._marker or ())
        if not any(item is self._marker for item in referrers):
            self._index_frozen()
        indexed = [held() for code in codes for held in self._frozen.get(_place(code), ())]
        return [item for item in (*referrers, *indexed) if type(item) is FunctionType]

    def _index_frozen(self) -> None:
        self._frozen = {}
        if gc.get_freeze_count():
            gc.unfreeze()
            try:
                functions = [item for item in gc.get_objects() if type(item) is FunctionType]
            finally:
                gc.freeze()
            for function in functions:
                self._frozen.setdefault(_place(function.__code__), []).append(weakref.ref(function))
        self._marker = [object()]


def _place(code: CodeType) -> tuple[str, int]:
    return code.co_filename, code.co_firstlineno
