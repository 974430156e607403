"""What hooked code gets in place of `range`, `zip`, `stack` and their like, and for its loops and lists."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sized
from functools import partial, reduce
from itertools import accumulate, pairwise
from types import GeneratorType
from typing import Any

from ...core.checks import branch
from ...core.tape import has_handle
from ...core.trees import TrackedList
from ...runtime.bytecode_hooks import Hook, Hooks
from ...symbolic import Expr, Size, minimum, total
from .induction import Induction, running_induction
from .lists import RepeatedList, counted_items, entries_of, list_of, tracked
from .rounds import Driven, rounds
from .sequences import Progression, Symbolic, SymbolicSequence, is_free_size, symbolic_range
from .support import Join

# Tells `runtime.patching` that the caller of a patched function is the model, and not this module.
_PASSES_CALLS_ON = True


def _sequence_of(induction: Induction, items: Any) -> SymbolicSequence | None:
    """What a loop over `items` would get, if their number is a formula."""
    if issubclass(type(items), Symbolic):
        return items.fixed()  # type: ignore[no-any-return]
    if _has_symbolic_rows(induction, items):
        rows = induction.support.parts(items, 0, None)
        return rows if isinstance(rows, SymbolicSequence) else SymbolicSequence(induction, len(rows), rows.__getitem__)
    return None


def _has_symbolic_rows(induction: Induction, item: Any) -> bool:
    if not isinstance(item, induction.support.adapter.tensor_type) or not (shape := item._handle.value.shape):
        return False
    rows = induction.assumptions.simplify(shape[0])
    return isinstance(rows, Expr) and induction.assumptions.admits_length(rows)


def _is_symbolic(induction: Induction, items: object) -> bool:
    return issubclass(type(items), Symbolic) or _has_symbolic_rows(induction, items)


def _iterable(items: Any) -> Any:
    induction = running_induction()
    if induction is None:
        return items
    if type(items) is GeneratorType:
        # Some releases of Python ask for the iterator of a generator expression twice.
        return items if items.gi_code is rounds.__code__ else Driven(items)
    sequence = _sequence_of(induction, items)
    return items if sequence is None else rounds(sequence)


def _container(item: Any) -> Any:
    induction = running_induction()
    return item if induction is None else induction.support.indexable(item)


def _new_list(items: list[Any]) -> list[Any]:
    induction = running_induction()
    if induction is None:
        return items
    made = tracked(induction, items)
    made.repeated = _repeated
    return made


def _repeated(items: TrackedList, count: Any) -> Any:
    """`[tensor] * n`, as the loop that appends those items `n` times."""
    induction = running_induction()
    if induction is None or not items or not all(map(has_handle, items)):
        return NotImplemented
    positions = _range(induction, count)
    if not issubclass(type(positions), Symbolic):
        return NotImplemented
    made = tracked(induction, ())
    for _ in _iterable(positions):
        made.extend(items)
    return made


def _range(induction: Induction, *args: Any) -> Any:
    ends = [induction.assumptions.simplify(induction.support.term_of(arg)) for arg in args]
    if not 1 <= len(ends) <= 3:
        return NotImplemented
    if all(type(end) is int for end in ends):
        return range(*ends)
    start, stop, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    if not is_free_size(start) or not is_free_size(step) or not induction.assumptions.admits_length(stop):
        return NotImplemented
    return symbolic_range(induction, start, stop, step)


def _enumerate(induction: Induction, items: Any, start: Any = 0) -> Any:
    first = induction.support.term_of(start)
    if not is_free_size(first) or (sequence := _sequence_of(induction, items)) is None:
        return NotImplemented

    def numbered(position: Size) -> tuple[Any, Any]:
        return induction.number(first + position), sequence.item(position)

    return SymbolicSequence(induction, sequence.length, numbered, is_iterator=True)


def _zip(induction: Induction, *columns: Any, strict: bool = False) -> Any:
    plain = [items for items in columns if not _is_symbolic(induction, items)]
    if len(plain) == len(columns) or (plain and not any(isinstance(items, Sized) for items in plain)):
        return NotImplemented
    found = [_sequence_of(induction, items) for items in columns]
    if plain:
        return zip(*[items if own is None else own.one_by_one() for items, own in zip(columns, found)], strict=strict)
    sequences = [sequence for sequence in found if sequence is not None]
    if strict and not all(branch(other.length == sequences[0].length, prefer=True) for other in sequences):
        # Eager raises only once the shortest has ended, but it does raise.
        raise ValueError("the arguments of a strict zip differ in length")

    def row(position: Size) -> tuple[Any, ...]:
        return tuple([sequence.item(position) for sequence in sequences])

    length = induction.assumptions.simplify(minimum(*[sequence.length for sequence in sequences]))
    return SymbolicSequence(induction, length, row, is_iterator=True)


def _reversed(induction: Induction, items: Any) -> Any:
    if _has_symbolic_rows(induction, items) and not hasattr(type(items), "__reversed__"):
        items = _sequence_of(induction, items)
    if not issubclass(type(items), Symbolic):
        return NotImplemented
    return SymbolicSequence(induction, items.length, items.fixed().backwards().item, is_iterator=True)


def _pairwise(induction: Induction, items: Any, /) -> Any:
    sequence = _sequence_of(induction, items)
    return NotImplemented if sequence is None else _zip(induction, sequence, sequence[1:])


def _map(induction: Induction, function: Callable[..., Any], /, *columns: Any, strict: bool = False) -> Any:
    rows = _zip(induction, *columns, strict=strict)
    return rows if rows is NotImplemented else _results(function, rows)


def _results(function: Callable[..., Any], rows: Any) -> Iterator[Any]:
    for row in _iterable(rows):
        yield function(*row)


def _accumulate(induction: Induction, items: Any, /, func: Any = None, *, initial: Any = None) -> Any:
    sequence = _sequence_of(induction, items)
    if sequence is None:
        return NotImplemented
    if initial is None:
        if not sequence:
            return iter(())
        initial, sequence = sequence[0], sequence[1:]
    return _running_totals(operator.add if func is None else func, sequence, initial)


def _running_totals(combine: Callable[[Any, Any], Any], items: SymbolicSequence, result: Any) -> Iterator[Any]:
    yield result
    for item in _iterable(items):
        result = combine(result, item)
        yield result


def _reduce(induction: Induction, combine: Callable[[Any, Any], Any], items: Any, /, *initial: Any) -> Any:
    """Not for a generator, whose items Python's own would keep alive for longer."""
    if len(initial) > 1 or (sequence := _sequence_of(induction, items)) is None:
        return NotImplemented
    if not sequence:
        return reduce(combine, (), *initial)
    result, rest = (initial[0], sequence) if initial else (sequence[0], sequence[1:])
    for item in _iterable(rest):
        result = combine(result, item)
    return result


def _sum(induction: Induction, items: Any, /, start: Any = 0) -> Any:
    if type(items) is not GeneratorType and not _is_symbolic(induction, items):
        return NotImplemented
    for item in _iterable(items):
        start = operator.add(start, item)
        del item
    return start


def _list(induction: Induction, items: Any = (), /) -> Any:
    if issubclass(type(items), TrackedList):
        return list_of(induction, entries_of(items))
    if type(items) is Progression:
        return items
    if type(items) is not GeneratorType and not _is_symbolic(induction, items):
        return tracked(induction, ()) if type(items) is tuple and not items else NotImplemented
    return _collected(induction, items)


def _collected(induction: Induction, items: Any) -> TrackedList:
    made = tracked(induction, ())
    for item in _iterable(items):
        made.append(item)
    return made


def _tuple(induction: Induction, items: Any, /) -> Any:
    if type(items) is not GeneratorType and not _is_symbolic(induction, items):
        return NotImplemented
    made = _list(induction, items)
    return made if issubclass(type(made), Symbolic) else tuple(made)


def _joined(induction: Induction, join: Join, callee: Any, items: Any, /, *args: Any, **options: Any) -> Any:
    """Join the items that there are, and stretch the result by what they stand for."""
    if not issubclass(type(items), Symbolic):
        return NotImplemented
    if type(items) is not RepeatedList:
        # An iterator has no length, and cannot be joined.
        items = _collected(induction, items[:])
    counted = list(counted_items(induction, entries_of(items)))
    result = callee([item for item, _ in counted], *args, **options)
    if type(items) is not RepeatedList:
        return result
    if options.get("out") is not None or not has_handle(result):
        items.refuse()
    axis, rank = join.axis(counted[0][0], *args, **options), result._handle.value.layout.ndim
    if type(axis) is not int:
        items.refuse()
    extra = []
    for item, count in counted:
        if (count == 1) is not True:
            shape = item._handle.value.shape if has_handle(item) else items.refuse()
            rows = shape[axis] if len(shape) == rank else 1
            if len(shape) != rank and not join.stacks:
                items.refuse()
            extra.append(rows * (count - 1))
    longer = induction.support.stretched(result, axis % rank, induction.assumptions.simplify(total(extra)))
    induction.note_made_up([longer])
    return longer


_BUILTINS: dict[int, Callable[..., Any]] = {
    id(builtin): shim
    for builtin, shim in (
        *((range, _range), (enumerate, _enumerate), (zip, _zip), (reversed, _reversed)),
        *((sum, _sum), (list, _list), (tuple, _tuple)),
        *((map, _map), (reduce, _reduce), (accumulate, _accumulate), (pairwise, _pairwise)),
    )
}


def _callee(callee: Any) -> Any:
    induction = running_induction()
    if induction is None:
        return callee
    if (shim := _BUILTINS.get(id(callee))) is not None:
        return partial(_call, partial(shim, induction), callee)
    if (join := induction.support.join_for(callee)) is not None:
        return partial(_call, partial(_joined, induction, join, callee), callee)
    shim = induction.support.shim_for(callee)
    return callee if shim is None else partial(_call, shim, callee)


def _call(shim: Callable[..., Any], callee: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Call the shim if it takes such arguments, and otherwise what the model meant to call."""
    try:
        result = shim(*args, **options)
    except TypeError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
            raise
        result = NotImplemented
    return callee(*args, **options) if result is NotImplemented else result


LOOP_HOOKS = Hooks(container=Hook(_container), callee=Hook(_callee), iterable=Hook(_iterable), new_list=Hook(_new_list))
