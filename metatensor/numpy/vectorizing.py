"""`np.vectorize`. A function of plain arithmetic and `if` is traced once for each of its branches, on whole arrays.

Any other is called for each element, as NumPy does, which pins the sizes.
"""

from __future__ import annotations

import builtins
import dis
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from ..core.checks import require
from ..core.operands import broadcast_shapes
from ..runtime.errors import ArgumentValueError, UnsupportedOpError
from ..runtime.patching import unpatched
from ..symbolic import Term
from .array import FUNCTIONS, Array
from .conversion import as_array, check_in_run, is_traced
from .errors import with_numpy_errors

_MOST_BRANCHES = 32
_NUMBERS = bool, int, float, np.bool, np.integer, np.floating
# With these a function could keep state, or act otherwise when an element fails.
_IMPURE = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR", "IMPORT_NAME", "MAKE_FUNCTION", "IS_OP")


class _NeedsElements(Exception):
    """The function does something that cannot be done for all elements at once."""


class _Branch:
    """One way through the function: its answer at each `if`, and the elements that go this way."""

    def __init__(self, answers: Sequence[bool]) -> None:
        self.answers, self.asked = list(answers), 0
        self.mask: Any = True

    def decide(self, truth: Any) -> bool:
        if self.asked == _MOST_BRANCHES:
            raise _NeedsElements
        if self.asked == len(self.answers):
            self.answers.append(False)
        answer = self.answers[self.asked]
        self.asked += 1
        self.mask = self.mask & (truth if answer else ~truth)
        return answer

    def refuse(self, where: Any, reason: str) -> None:
        check_in_run(~(where & self.mask), reason)


def _operator(name: str, is_reflected: bool = False) -> Callable[[_Element, object], Any]:
    return lambda self, other: _arithmetic(name, other, self) if is_reflected else _arithmetic(name, self, other)


def _comparison(ufunc: np.ufunc) -> Callable[[_Element, object], Any]:
    return lambda self, other: self.like(ufunc(self.array, _array_of(other)))


class _Element:
    """Acts as one number, and holds those of all the elements. NumPy's scalars raise nothing, unlike Python's."""

    __slots__ = ("array", "branch", "is_python")

    def __init__(self, array: Any, branch: _Branch, is_python: bool) -> None:
        self.array, self.branch, self.is_python = array, branch, is_python

    def like(self, array: Any) -> _Element:
        return _Element(array, self.branch, self.is_python)

    def __bool__(self) -> bool:
        return self.branch.decide(self.array != 0)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> _Element:
        if method != "__call__" or options or ufunc.signature or ufunc.nout > 1:
            raise _NeedsElements
        return _Element(ufunc(*map(_array_of, inputs)), self.branch, is_python=False)

    def __neg__(self) -> _Element:
        negated: _Element = self * -1
        return negated

    def __abs__(self) -> _Element:
        return self.like(abs((self * 1).array))

    def _needs_a_number(self, *_: object) -> Any:
        raise _NeedsElements

    __getattr__ = __index__ = __float__ = __int__ = __hash__ = __repr__ = __array__ = _needs_a_number
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __and__ = __rand__ = _comparison(np.bitwise_and)
    __or__ = __ror__ = _comparison(np.bitwise_or)
    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)
    __lt__, __le__ = _comparison(np.less), _comparison(np.less_equal)
    __gt__, __ge__ = _comparison(np.greater), _comparison(np.greater_equal)


def _array_of(number: object) -> Any:
    if isinstance(number, _Element):
        return number.array
    if not isinstance(number, (*_NUMBERS, Term)):
        raise _NeedsElements
    return number


def _arithmetic(name: str, *operands: Any) -> _Element:
    """Apply an operator to elements. Where Python's numbers would raise or outgrow an array's, the run refuses."""
    ufunc, elements = getattr(np, name), [operand for operand in operands if isinstance(operand, _Element)]
    branch, (left, right) = elements[0].branch, map(_array_of, operands)
    has_numpy_scalar = any(isinstance(operand, np.generic) for operand in operands)
    if has_numpy_scalar or not all(element.is_python for element in elements):
        return _Element(ufunc(left, right), branch, is_python=False)
    left, right = (
        side.astype(int) if isinstance(side, Array) and side.dtype == bool else side for side in (left, right)
    )
    if name == "power" and as_array(right).dtype.kind == "i" and as_array(left).dtype.kind == "i":
        if not isinstance(right, int):
            raise _NeedsElements
        left = left if right >= 0 else left.astype(float)
    result = ufunc(left, right)
    if name in ("divide", "floor_divide", "remainder") and is_traced(right):
        branch.refuse(as_array(right) == 0, "division by zero")
    elif name in ("divide", "floor_divide", "remainder") and right == 0:
        raise _NeedsElements
    elif name == "power" and result.dtype.kind == "f":
        branch.refuse(
            np.isfinite(left) & np.isfinite(right) & ~np.isfinite(result), "a power is no finite, real number"
        )
    elif name != "remainder" and result.dtype.kind == "i":
        branch.refuse(abs(ufunc(as_array(left, float), right)) >= 2.0**63, "an integer needs more than 64 bits")
    return _Element(result, branch, is_python=True)


def _math(real: Callable[..., Any], ufunc: np.ufunc, *numbers: Any) -> Any:
    """Apply a function of `math` to elements. The run refuses where NumPy's gives NaN or an infinity."""
    element = next((number for number in numbers if isinstance(number, _Element)), None)
    if element is None:
        return real(*numbers)
    if len(numbers) != ufunc.nin:
        raise _NeedsElements
    floats = [as_array(_array_of(number), float) for number in numbers]
    result = ufunc(*floats)
    if result.dtype != bool:
        is_undefined = np.isnan(result) & ~np.isnan(floats[0]) & ~np.isnan(floats[-1])
        is_too_large = np.isinf(result) & np.isfinite(floats[0]) & np.isfinite(floats[-1])
        element.branch.refuse(is_undefined | is_too_large, f"math.{real.__name__} has no finite result here")
    return _Element(result, element.branch, is_python=True)


def _whole(real: Callable[..., Any], ufunc: np.ufunc, number: Any, *others: object) -> Any:
    if not isinstance(number, _Element):
        return real(number, *others)
    if others:
        raise _NeedsElements
    array = number.array
    if array.dtype.kind == "f":
        number.branch.refuse(~(abs(array) < 2.0**63), "a number is no integer of 64 bits")
        array = ufunc(array)
    return _Element(array.astype(int), number.branch, is_python=True)


def _float(number: Any) -> Any:
    return _Element(number.array.astype(float), number.branch, True) if isinstance(number, _Element) else float(number)


_AS_IN_MATH = (
    "sqrt exp expm1 log log2 log10 log1p sin cos tan sinh cosh tanh "
    "asin acos atan atan2 hypot fabs isnan isinf isfinite"
)
# What the function may call, and what it gets in the place of each.
_ELEMENTWISE: dict[object, object] = {
    **{builtin: builtin for builtin in (abs, min, max, bool, range)},
    **{(real := unpatched(math, name)): partial(_math, real, getattr(np, name)) for name in _AS_IN_MATH.split()},
    **{getattr(math, name): partial(_whole, getattr(math, name), getattr(np, name)) for name in ("floor", "ceil")},
    int: partial(_whole, int, np.trunc),
    round: partial(_whole, round, np.rint),
    float: _float,
}


def _elementwise(item: Any, depth: int = 0) -> Any:
    """A replacement for a function or for what it names. Anything that might keep state is refused."""
    item = getattr(item, "replaces", item)
    if item is None or isinstance(item, (*_NUMBERS, Term, np.ufunc)):
        return item
    if isinstance(item, type | type(abs)) and item in _ELEMENTWISE:
        return _ELEMENTWISE[item]
    if not isinstance(item, FunctionType) or depth > 4 or item.__code__.co_exceptiontable:
        raise _NeedsElements
    code, namespace = item.__code__, {}
    instructions = list(dis.get_instructions(code))
    if any(instruction.opname in _IMPURE for instruction in instructions):
        raise _NeedsElements

    def replacement(value: object) -> object:
        if value is not math and value is not np:
            return _elementwise(value, depth + 1)
        names = vars(value).keys() & set(code.co_names)
        return SimpleNamespace(**{name: _elementwise(unpatched(value, name), depth + 1) for name in names})

    for name in {instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"}:
        namespace[name] = replacement(item.__globals__.get(name, vars(builtins).get(name, NotImplemented)))
    cells = tuple(CellType(replacement(cell.cell_contents)) for cell in item.__closure__ or ())
    constants = [replacement(constant) if hasattr(constant, "replaces") else constant for constant in code.co_consts]
    defaults = tuple(map(replacement, item.__defaults__ or ()))
    copy = FunctionType(code.replace(co_consts=tuple(constants)), namespace, item.__name__, defaults, cells)
    copy.__kwdefaults__ = {name: replacement(value) for name, value in (item.__kwdefaults__ or {}).items()}
    return copy


def _outputs(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _branches(call: Callable[..., Any], arrays: Sequence[Any], is_python: bool) -> list[tuple[Any, list[Any]]]:
    """For each way through the function, which elements take it, and its outputs."""
    found: list[tuple[Any, list[Any]]] = []
    waiting: list[list[bool]] = [[]]
    while waiting:
        if len(found) == _MOST_BRANCHES:
            raise _NeedsElements
        branch = _Branch(given := waiting.pop())
        try:
            result = call(*[_Element(array, branch, is_python) for array in arrays])
        except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError):
            raise _NeedsElements from None
        found.append((branch.mask, [as_array(_array_of(output)) for output in _outputs(result)]))
        waiting += [[*branch.answers[:place], True] for place in range(len(given), len(branch.answers))]
    if len({len(outputs) for _, outputs in found}) > 1:
        raise _NeedsElements
    return found


def _all_at_once(call: Callable[..., Any], arrays: Sequence[Any], otypes: Sequence[Any] | None) -> list[Any]:
    if any(array.dtype.kind == "c" or array.dtype == np.uint64 for array in arrays):
        raise _NeedsElements
    wide = [array.astype({"f": float, "b": bool}.get(array.dtype.kind, int), copy=False) for array in arrays]
    branches = _branches(call, wide, is_python=True)
    if otypes is None:
        # NumPy takes the dtypes from the first elements. Their values matter only if the branches differ in them.
        trials = _branches(call, [array[(0,) * array.ndim] for array in arrays], is_python=False)
        dtypes = [[output.dtype for output in outputs] for _, outputs in trials]
        otypes = next((own for (mask, _), own in zip(trials, dtypes) if own != dtypes[-1] and mask), dtypes[-1])
    shape = broadcast_shapes(*[array.shape for array in arrays])
    results = [FUNCTIONS["empty"](shape, dtype) for dtype in otypes]
    for place, (mask, outputs) in enumerate(branches):
        for result, output in zip(results, outputs, strict=True):
            np.copyto(result, output, "unsafe", mask if place else True)
    return results


def _one_by_one(call: Callable[..., Any], arrays: Sequence[Any], otypes: Sequence[Any] | None) -> list[Any]:
    if otypes is None:
        otypes = [as_array(output).dtype for output in _outputs(call(*[array[(0,) * array.ndim] for array in arrays]))]
    spread = np.broadcast_arrays(*arrays)
    results = [FUNCTIONS["empty"](spread[0].shape, dtype) for dtype in otypes]
    for index in np.ndindex(*map(int, spread[0].shape)):
        for result, output in zip(results, _outputs(call(*[array.item(index) for array in spread])), strict=True):
            result[index] = output
    return results


def _by_signature(
    call: Callable[..., Any], arrays: Sequence[Any], otypes: Sequence[Any] | None, signature: str
) -> list[Any]:
    """One call for each of the sub-arrays that a signature such as `(n),(n)->()` describes."""
    named = [re.findall(r"\w+", spec) for spec in re.findall(r"\((.*?)\)", signature.partition("->")[0])]
    sizes: dict[str, Any] = {}
    for array, names in zip(arrays, named, strict=True):
        require(array.ndim >= len(names), "an operand has too few axes for {}", signature, error=ArgumentValueError)
        for name, size in zip(names[::-1], array.shape[::-1]):
            require(sizes.setdefault(name, size) == size, "{} is both {} and {}", name, sizes[name], size)
    cuts = [array.ndim - len(names) for array, names in zip(arrays, named)]
    outer = broadcast_shapes(*[array.shape[:cut] for array, cut in zip(arrays, cuts)])
    shapes: list[Any] = [(*outer, *array.shape[cut:]) for array, cut in zip(arrays, cuts)]
    spread = [np.broadcast_to(array, shape) for array, shape in zip(arrays, shapes)]
    rows = [_outputs(call(*[array[index] for array in spread])) for index in np.ndindex(*map(int, outer))]
    require(bool(rows), "np.vectorize with a signature cannot be traced on nothing", error=UnsupportedOpError)
    stacks = [np.stack([as_array(array) for array in column]) for column in zip(*rows)]
    dtypes = otypes or [as_array(array).dtype for array in rows[0]]
    return [array.astype(dtype, copy=False).reshape((*outer, *array.shape[1:])) for array, dtype in zip(stacks, dtypes)]


@with_numpy_errors
def call_vectorized(vectorized: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What `vectorized(*args, **kwargs)` gives, for an instance of `np.vectorize`."""
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    keys = [key for key in given if key not in vectorized.excluded]
    arrays, otypes = [as_array(given[key]) for key in keys], vectorized.otypes

    def call(function: Callable[..., Any], *elements: object) -> Any:
        own = given | dict(zip(keys, elements))
        return function(*[own[place] for place in range(len(args))], **{name: own[name] for name in kwargs})

    if vectorized.signature is not None:
        results = _by_signature(partial(call, vectorized.pyfunc), arrays, otypes, vectorized.signature)
    else:
        if otypes is None:
            for array in arrays:
                require(array.size > 0, "np.vectorize needs `otypes` for an empty array", error=ArgumentValueError)
        try:
            if any(not isinstance(item, (*_NUMBERS, Term, str)) for key, item in given.items() if key not in keys):
                raise _NeedsElements
            results = _all_at_once(partial(call, _elementwise(vectorized.pyfunc)), arrays, otypes)
        except _NeedsElements:
            results = _one_by_one(partial(call, vectorized.pyfunc), arrays, otypes)
    return results[0] if len(results) == 1 else tuple(results)
