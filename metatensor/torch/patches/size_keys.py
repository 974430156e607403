"""Symbolic sizes as keys of dicts, sets and `functools.lru_cache`, in code that was seen to hash one.

A hash would pin the size. In its place, the key is compared with each that the container has, and each comparison is a
branch. So `{4: 0.5}.get(n)` has the two paths `n == 4` and `n != 4`, and an empty cache has one.
"""

from __future__ import annotations

import functools
import numbers
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, MethodType
from typing import Any

import torch

from ...core.checks import branch
from ...runtime.bytecode_hooks import Hook, Hooks
from ...symbolic import Assumptions, Expr
from ...symbolic.scope import current
from ..engine.symbols import TermNode, term_of

# Tells `runtime.patching` that the caller of a patched function is the model, and not this module.
_PASSES_CALLS_ON = True
_DICTS = (dict, OrderedDict, defaultdict)
_SEARCHED: tuple[type, ...] = (*_DICTS, set, frozenset, type({}.keys()), type(OrderedDict().keys()))
_METHODS_WITH_A_KEY = ("get", "setdefault", "pop", "move_to_end")
_CACHE = type(functools.cache(int))
# A longer table would have too many paths, so a key for it is pinned.
_MOST_KEYS = 16


class StoredSize(torch.SymInt):
    """A size in a dict's key. It has the hash of its value at the witness, which it does not pin."""

    def __init__(self, size: torch.SymInt) -> None:
        super().__init__(size.node)  # type: ignore[no-untyped-call]
        decider = current()
        assert isinstance(decider, Assumptions)
        self._hash = hash(decider.evaluate(size.node.term))

    def __hash__(self) -> int:
        return self._hash


@dataclass
class KeyedState:
    """What one trace has done with sizes as keys."""

    # The code that hashed a size, by `id`: where that pinned the size, and where it raised.
    pinning_code: dict[int, CodeType] = field(default_factory=dict)
    refused_code: dict[int, CodeType] = field(default_factory=dict)
    # The containers that were given a symbolic key, by `id`.
    tables: dict[int, Any] = field(default_factory=dict)
    # For each of the model's cached functions, the cache that holds its results for symbolic arguments.
    caches: dict[object, Any] = field(default_factory=dict)

    def clear(self) -> None:
        """Take out the symbolic keys, which mean nothing after the trace."""
        for table in self.tables.values():
            for key in [key for key in table if _has_sizes(key)] if type(table) in _DICTS else ():
                del table[key]
        self.tables.clear()
        self.caches.clear()


def keyed_state() -> KeyedState:
    """Return that of the present trace."""
    memo = current().memo
    state: KeyedState = memo.get(KeyedState) or memo.setdefault(KeyedState, KeyedState())
    return state


def _is_size(item: object) -> bool:
    return isinstance(item, torch.SymInt) and isinstance(item.node, TermNode) and isinstance(item.node.term, Expr)


def _has_sizes(key: Any) -> bool:
    return any(map(_has_sizes, key)) if type(key) in (tuple, torch.Size) else _is_size(key)


def has_symbolic_keys(tree: Any) -> bool:
    """Whether a dict in a nest of dicts, lists and tuples has one. A program's result cannot."""
    if isinstance(tree, dict):
        return any(map(_has_sizes, tree)) or any(map(has_symbolic_keys, tree.values()))
    return type(tree) in (list, tuple) and any(map(has_symbolic_keys, tree))


def _counts_rounds(key: Any) -> bool:
    """Whether the key has the index of a loop's general round, and so stands for many keys."""
    if isinstance(key, tuple):
        return any(map(_counts_rounds, key))
    return _is_size(key) and not all(symbol.name.isidentifier() for symbol in key.node.term.symbols)


def _with_each_size(function: Callable[[Any], object], key: Any) -> Any:
    if type(key) in (tuple, torch.Size):
        return type(key)([_with_each_size(function, part) for part in key])
    return function(key) if _is_size(key) else key


def _size_pairs(first: Any, second: Any) -> list[tuple[Any, Any]] | None:
    """List the numbers that must be equal for two keys to be. None if the keys differ at every size."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        parts = [_size_pairs(*pair) for pair in zip(first, second)]
        is_alike = len(first) == len(second) and None not in parts
        return [pair for part in parts for pair in part or ()] if is_alike else None
    if _is_size(first) or _is_size(second):
        are_numbers = all(isinstance(side, torch.SymInt | numbers.Real) for side in (first, second))
        return [(term_of(first), term_of(second))] if are_numbers else None
    if _has_sizes(first) or _has_sizes(second):
        return None
    return [] if second in {first} else None


def _resolved(table: Any, key: Any) -> Any:
    """Return the table's own key that equals this one, or else one that is new to it."""
    if not current().records:
        return key
    state, is_symbolic = keyed_state(), _has_sizes(key)
    has_symbolic_keys = bool(state.tables) and any(map(_has_sizes, table))
    if not has_symbolic_keys and (not is_symbolic or len(table) > _MOST_KEYS):
        return key
    if _counts_rounds(key):
        key = _with_each_size(int, key)
    for own in table:
        pairs = _size_pairs(own, key)
        if pairs is not None and all(branch(first == second, prefer=False) for first, second in pairs):
            return own
    if is_symbolic:
        state.tables[id(table)] = table
    return _with_each_size(StoredSize, key)


class _Table:
    """Stands for a dict or a set during one operation."""

    __slots__ = ("_table",)

    def __init__(self, table: Any) -> None:
        self._table = table

    def __contains__(self, key: object) -> bool:
        return self._table.__contains__(_resolved(self._table, key))  # type: ignore[no-any-return]

    def __getitem__(self, key: object) -> object:
        return _with_key(self._table.__getitem__, key)

    def __setitem__(self, key: object, value: object) -> None:
        _with_key(self._table.__setitem__, key, value)


def _with_key(method: Any, /, *args: Any, **kwargs: Any) -> object:
    """Call a dict's method, whose first argument is a key."""
    if args:
        args = _resolved(method.__self__, args[0]), *args[1:]
    try:
        return method(*args, **kwargs)
    except KeyError as error:
        # A `raise` marks it as the model's error, and not as a bug of ours.
        raise KeyError(*error.args) from None


@dataclass(frozen=True)
class _Call:
    """The arguments of a cached function. They are equal to others with the same formulas."""

    key: Hashable
    args: tuple[Any, ...] = field(compare=False)
    kwargs: dict[str, Any] = field(compare=False)


def _call_cached(cached: Any, /, *args: Any, **kwargs: Any) -> object:
    """Call a function under `lru_cache`. Two formulas that are equal only at some sizes get a result each."""
    arguments = args, tuple(kwargs.items())
    if not current().records or not _has_sizes(arguments):
        return cached(*args, **kwargs)
    caches = keyed_state().caches
    if cached not in caches:
        with_cache = functools.lru_cache(cached.cache_parameters()["maxsize"])
        caches[cached] = with_cache(lambda call: cached.__wrapped__(*call.args, **call.kwargs))
    return caches[cached](_Call(_by_formulas(arguments), args, kwargs))


def _by_formulas(key: Any) -> Any:
    if type(key) in (tuple, torch.Size):
        return tuple(map(_by_formulas, key))
    # The call holds the size, so its term's `id` stays its own.
    return (Expr, id(key.node.term)) if _is_size(key) else key


def _callee(callee: Any) -> object:
    kind = type(callee)
    if kind is _CACHE:
        return functools.partial(_call_cached, callee)
    if kind is MethodType and type(callee.__func__) is _CACHE:
        return functools.partial(_call_cached, callee.__func__, callee.__self__)
    if kind is BuiltinMethodType and type(callee.__self__) in _DICTS and callee.__name__ in _METHODS_WITH_A_KEY:
        return functools.partial(_with_key, callee)
    return callee


SIZE_KEYS = Hooks(
    container=Hook(lambda item: _Table(item) if type(item) in _DICTS else item),
    searched=Hook(lambda item: _Table(item) if type(item) in _SEARCHED else item),
    callee=Hook(_callee),
    is_for_all_own_code=True,
)
