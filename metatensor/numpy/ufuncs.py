"""Universal functions. NumPy itself says which dtypes a call has; then one of our operators computes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.checks import known, require
from ..core.dtypes import WIDE_UNSIGNED
from ..core.operands import broadcast_shapes, require_expandable
from ..core.registry import find
from ..executors.numpy.routines import find_ufunc
from ..runtime.errors import ArgumentTypeError, UnsupportedOpError
from ..tensor import shaping
from ..tensor.adapter import call
from ..tensor.tensor import MetaTensor
from .array import FUNCTIONS, Array, ArrayLike
from .blame import ERRORS, raise_if_gap
from .conversion import (
    as_array,
    as_tensor,
    check_in_run,
    common_type,
    exclude_from_memory,
    normalize_axis,
    weak_number,
    wrap_result,
)
from .dtypes import DTypeLike, from_numpy_dtype
from .errors import RealArrayWriteError, with_numpy_errors
from .indexing import copy_if_overlapping, tensor_indices
from .ufunc_methods import apply_at

_SAME_NAME = (
    "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt floor "
    "ceil trunc deg2rad rad2deg hypot maximum "
    "minimum fmax fmin gcd lcm logaddexp logaddexp2 nextafter floor_divide isnan isinf signbit logical_and "
    "logical_or logical_xor logical_not"
)
_OPERATORS = {
    **{name: name for name in _SAME_NAME.split()},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{
        name: f"{name}.Tensor"
        for name in ("add", "remainder", "fmod", "copysign", "bitwise_and", "bitwise_or", "bitwise_xor", "ldexp")
    },
    **dict(
        subtract="sub.Tensor",
        multiply="mul.Tensor",
        divide="div.Tensor",
        power="pow.Tensor_Tensor",
        float_power="pow.Tensor_Tensor",
    ),
    **dict(
        equal="eq.Tensor",
        not_equal="ne.Tensor",
        less="lt.Tensor",
        less_equal="le.Tensor",
        greater="gt.Tensor",
        greater_equal="ge.Tensor",
    ),
    **dict(
        left_shift="bitwise_left_shift.Tensor",
        right_shift="bitwise_right_shift.Tensor",
        invert="bitwise_not",
        negative="neg",
    ),
    **dict(
        absolute="abs",
        fabs="abs",
        positive="clone",
        conjugate="conj_physical",
        radians="deg2rad",
        degrees="rad2deg",
        frexp="frexp.Tensor",
    ),
    # From scipy.special.
    **dict(
        erf="erf",
        erfc="erfc",
        erfinv="erfinv",
        expit="sigmoid",
        logit="logit",
        gammaln="lgamma",
        psi="digamma",
        xlogy="xlogy.Tensor",
    ),
}
_UNCHANGED_BOOLS = ("absolute", "floor", "ceil", "trunc")
# ATen refuses an integer divisor of 0, and NumPy does not.
_DIVISIONS = ("floor_divide", "remainder", "fmod", "divmod", "reciprocal")
# The low bits of their results are the same for signed and unsigned operands.
_IGNORE_SIGN = ("add", "subtract", "multiply", "square", "negative", "bitwise_and", "bitwise_or", "bitwise_xor")


def _matmul(left: MetaTensor, right: MetaTensor) -> MetaTensor:
    return left.long() @ right.long() != 0 if left.dtype == "bool" else left @ right


_COMPOSED: dict[str, Callable[..., Any]] = {
    "square": lambda x: x * x,
    "sign": lambda x: x.sgn().masked_fill(x.isnan(), math.nan) if x.dtype.is_floating_point else x.sgn(),
    "rint": lambda x: call("complex", x.real.round(), x.imag.round()) if x.dtype.is_complex else x.round(),
    "reciprocal": lambda x: x.reciprocal(),
    "cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "isfinite": lambda x: x.isfinite(),
    "divmod": lambda x, y: (x // y, x % y),
    "matmul": _matmul,
    "vecdot": lambda x, y: _matmul(x.conj().unsqueeze(-2), y.unsqueeze(-1))[..., 0, 0],
    "matvec": lambda x, y: _matmul(x, y.unsqueeze(-1))[..., 0],
    "vecmat": lambda x, y: _matmul(x.conj().unsqueeze(-2), y)[..., 0, :],
}
_REDUCTIONS = dict(
    add="sum",
    multiply="prod",
    maximum="max",
    minimum="min",
    fmax="nanmax",
    fmin="nanmin",
    logical_and="all",
    logical_or="any",
    logaddexp="logsumexp",
)
_SCANS = dict(add="cumsum", multiply="cumprod", maximum="cummax", minimum="cummin", logaddexp="logcumsumexp")


def buffered_cast(item: ArrayLike, dtype: DTypeLike) -> MetaTensor:
    """A cast that counts as no memory, since NumPy casts operands piece by piece and never holds a whole copy."""
    tensor = as_tensor(item, dtype)
    if isinstance(item, Array | MetaTensor) and tensor is not as_tensor(item):
        exclude_from_memory(tensor)
    return tensor


def order_key(tensor: MetaTensor) -> MetaTensor:
    """Signed numbers in the same order, since ATen orders neither bools nor wide unsigned integers."""
    if tensor.dtype.is_signed:
        return tensor
    key = buffered_cast(tensor, np.int64)
    # Flipping the top bit moves the upper half of uint64 above the lower again.
    return exclude_from_memory(key + -(2**63)) if tensor.dtype == "uint64" else key


def _resolved(
    ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any, outs: Sequence[Any], casting: Any
) -> tuple[np.dtype[Any], ...]:
    """The dtypes of the loop that NumPy would pick: the inputs', then the outputs'."""
    has_array = any(weak_number(operand) is None for operand in inputs)

    def type_of(item: ArrayLike) -> np.dtype[Any] | type:
        number = weak_number(item)
        if number is None:
            return np.dtype(as_tensor(item).dtype.name)
        # A Python type tells NumPy that the operand is weak, which a bool never is.
        return type(number) if has_array and not isinstance(number, bool) else np.dtype(type(number))

    given = [type_of(operand) for operand in inputs]
    options: dict[str, Any] = (
        {} if dtype is None else {"signature": (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout}
    )
    try:
        return ufunc.resolve_dtypes(
            (*given, *[None if out is None else out.dtype for out in outs]), casting=casting, **options
        )
    except TypeError as error:
        raise ArgumentTypeError(str(error)) from None


def _integers_to_compare(inputs: Sequence[ArrayLike], dtypes: Sequence[np.dtype[Any]]) -> list[MetaTensor]:
    """Cast a comparison's operands so that a Python integer outside the array's dtype works, as in `pixels == 300`."""
    if all(weak_number(operand) is None for operand in inputs):
        return [buffered_cast(operand, own) for operand, own in zip(inputs, dtypes)]
    operands = []
    for operand in inputs:
        is_unsigned = operand >= 2**63 if type(operand) is int else getattr(operand, "dtype", None) == "uint64"
        operands.append(buffered_cast(operand, np.uint64 if is_unsigned else np.int64))
    return operands


def _name_for_run(ufunc: np.ufunc) -> str | None:
    """The name by which a run finds the ufunc again, if it is NumPy's or SciPy's."""
    return next((name for name in (ufunc.__name__, f"special.{ufunc.__name__}") if find_ufunc(name) is ufunc), None)


def _lacks_operator(ufunc: np.ufunc, name: str, inputs: Sequence[ArrayLike], operands: list[MetaTensor]) -> bool:
    """Whether only NumPy's own loop gives this element-wise result."""
    if ufunc.signature is not None or _name_for_run(ufunc) is None:
        return False
    if name not in _OPERATORS and name not in _COMPOSED:
        return True
    if any(operand.dtype.is_complex for operand in operands):
        return find_ufunc(name) is None or name.startswith(("less", "greater", "max", "min", "fmax", "fmin"))
    may_be_zero = type(inputs[-1]) is not int or inputs[-1] == 0
    if name in _DIVISIONS and may_be_zero and not operands[-1].dtype.is_inexact:
        return True
    return name not in _IGNORE_SIGN and any(operand.dtype == "uint64" for operand in operands)


def _computed(name: str, operands: list[MetaTensor], into: MetaTensor | None = None) -> Any:
    """Record the operator for a ufunc, writing `into` a tensor where the operator has a form that can."""
    if name in _UNCHANGED_BOOLS and operands[0].dtype == "bool":
        return operands[0].clone()
    if any(operand.dtype in WIDE_UNSIGNED for operand in operands):
        # There is no arithmetic on these types, but int64 has the same low bits.
        operands, into = [buffered_cast(operand, np.int64) for operand in operands], None
    if name not in _OPERATORS and name not in _COMPOSED:
        raise UnsupportedOpError(f"the ufunc {name} cannot be traced")
    if name in _COMPOSED:
        return _COMPOSED[name](*operands)
    stem, dot, overload = _OPERATORS[name].partition(".")
    out_name = f"{_OPERATORS[name]}_out" if dot else f"{stem}.out"
    if into is not None and into is operands[0] and find(f"{stem}_{dot}{overload}"):
        return call(f"{stem}_{dot}{overload}", *operands)
    if into is not None and find(out_name):
        return call(out_name, *operands, out=into)
    return call(_OPERATORS[name], *operands)


def _call(
    ufunc: np.ufunc,
    *inputs: ArrayLike,
    out: Any = None,
    where: Any = True,
    dtype: DTypeLike = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
    axis: int = -1,
) -> Any:
    outs, name = out or (None,) * ufunc.nout, ufunc.__name__
    if any(isinstance(target, np.ndarray) for target in outs):
        raise RealArrayWriteError(f"np.{name} cannot write a traced result into a real array")
    inputs = tuple(operand if weak_number(operand) is not None else as_tensor(operand) for operand in inputs)
    dtypes = _resolved(ufunc, inputs, dtype, outs, casting)
    if dtypes[-1].kind == "b" and dtypes[0].kind in "iu":
        operands = _integers_to_compare(inputs, dtypes)
    else:
        operands = [buffered_cast(operand, own) for operand, own in zip(inputs, dtypes)]
    if name == "power" and type(inputs[1]) is int and dtypes[0].kind in "iu":
        require(inputs[1] >= 0, "integers have no negative powers")
    elif name == "power" and dtypes[0].kind == "i":
        _, exponents = shaping.broadcast_tensors(*operands)
        check_in_run(exponents >= 0, "integers have no negative powers")
    if name == "power" and type(inputs[1]) in (int, float) and inputs[1] == 2:
        name, operands = "multiply", operands[:1] * 2
    if ufunc.signature is not None:
        ranks = {"matvec": (2, 1), "vecmat": (1, 2)}.get(name, (1, 1))
        require(
            all(operand.ndim >= rank for operand, rank in zip(operands, ranks)),
            "the operands need {} and {} axes",
            *ranks,
        )
    if name == "vecdot":
        operands = [operand.movedim(normalize_axis(axis, operand.ndim), -1) for operand in operands]
    into = None
    if outs[0] is not None and ufunc.signature is None:
        operands = [copy_if_overlapping(outs[0]._tensor, operand) for operand in operands]
        shape = broadcast_shapes(*[operand.shape for operand in operands])
        require_expandable(shape, outs[0].shape, "the result")
        is_direct = where is True and ufunc.nout == 1 and outs[0].dtype == dtypes[-1] and len(shape) == outs[0].ndim
        into = outs[0]._tensor if is_direct and all(known(a == b) for a, b in zip(shape, outs[0].shape)) else None
    if _lacks_operator(ufunc, name, inputs, operands):
        own_name = _name_for_run(ufunc) if name == ufunc.__name__ else name
        computed = call("_numpy_ufunc", own_name, operands, [from_numpy_dtype(own) for own in dtypes[ufunc.nin :]])
        for made, target in zip(computed, outs):
            if target is not None:
                exclude_from_memory(made)
        computed = computed if ufunc.nout > 1 else computed[0]
    else:
        computed = _computed(name, operands, into)
    results = []
    for result, own, target in zip(computed if ufunc.nout > 1 else [computed], dtypes[ufunc.nin :], outs):
        result = result.to(from_numpy_dtype(own))
        if target is not None and result is not into:
            np.copyto(target, as_array(result), "unsafe", where)
        results.append(wrap_result(result) if target is None else target)
    return results[0] if ufunc.nout == 1 else tuple(results)


def _at(ufunc: np.ufunc, target: Array, key: object, values: Any = None) -> None:
    if isinstance(target, np.ndarray):
        raise RealArrayWriteError(f"np.{ufunc.__name__}.at cannot write traced values into a real array")
    view, indices = tensor_indices(target._tensor, key)
    if ufunc in (np.add, np.subtract) and indices and np.can_cast(common_type(target, values), target.dtype):
        amounts = as_tensor(values, target.dtype)
        call("index_put_", view, indices, amounts if ufunc is np.add else -amounts, True)
    else:
        apply_at(ufunc, target, key, values)


def apply_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """Trace a call of a ufunc, or of its method `reduce`, `accumulate`, `reduceat`, `outer` or `at`."""
    try:
        return _apply_ufunc(ufunc, method, *inputs, **options)
    except ERRORS as error:
        raise_if_gap(error, ufunc.__name__, getattr(ufunc, method), inputs, options)
        raise


@with_numpy_errors
def _apply_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = ufunc.__name__
    if method == "__call__":
        if options.get("order", "K") not in ("K", None) and max(map(np.ndim, inputs)) > 1 and not options.get("out"):
            order = options.pop("order")
            require(order != "A", 'a ufunc cannot be traced with order="A"', error=UnsupportedOpError)
            return FUNCTIONS["asarray"](_call(ufunc, *inputs, **options), order=order)
        return _call(ufunc, *inputs, **options)
    if method == "outer":
        left, right = map(as_array, inputs)
        return _call(ufunc, left.reshape(*left.shape, *[1] * right.ndim), right, **options)
    if method == "at":
        return _at(ufunc, *inputs)
    table = {"reduce": _REDUCTIONS, "accumulate": _SCANS}.get(method, {})
    require(method == "reduce" or np.ndim(inputs[0]) > 0, "a 0-d array cannot be accumulated", error=ArgumentTypeError)
    options = {
        key: value[0] if key == "out" else value for key, value in options.items() if value is not None or key == "axis"
    }
    is_plain = as_tensor(inputs[0]).dtype.is_signed and options.keys() <= {"axis", "keepdims", "out"}
    if name in table and (name in ("add", "multiply") or (is_plain and not as_tensor(inputs[0]).dtype.is_complex)):
        return FUNCTIONS[table[name]](*inputs, **{"axis": 0, **options})
    return FUNCTIONS[f"ufunc.{method}"](ufunc, *inputs, **options)


def _repeats(sequence: object, count: object) -> bool:
    """Whether `sequence * count` is Python's repetition, as it is for NumPy's scalars."""
    return isinstance(sequence, list | tuple | str) and isinstance(count, Array) and count._is_scalar


@with_numpy_errors
def apply_operator(ufunc: np.ufunc, left: Any, right: Any, spare: ArrayLike | None) -> Any:
    """Trace a Python operator such as `left + right`.

    `spare` is an operand that nothing else refers to, so the result may take its memory.
    """
    if ufunc is np.power and type(right) is int and right == 2 and getattr(left, "dtype", None) == np.bool:
        return np.square(left)
    is_no_number = right is None or isinstance(right, str)
    if is_no_number and ufunc in (np.equal, np.not_equal):
        return FUNCTIONS["full"](left.shape, ufunc is np.not_equal)[()]
    if is_no_number or getattr(right, "__array_ufunc__", True) is None:
        return NotImplemented
    if ufunc is np.multiply and (_repeats(left, right) or _repeats(right, left)):
        return NotImplemented
    if (
        isinstance(spare, Array)
        and spare._owns_data
        and not isinstance(other := right if spare is left else left, list | tuple)
    ):
        shape = getattr(other, "shape", ())
        whole = broadcast_shapes(spare.shape, shape) if len(shape) == spare.ndim else ()
        fits = not shape or (
            bool(whole) and all(known(a == b) and known(b == c) for a, b, c in zip(shape, spare.shape, whole))
        )
        if fits and _resolved(ufunc, (left, right), None, [None], "same_kind")[-1] == spare.dtype:
            return _call(ufunc, spare, other, out=(spare,))
    return apply_ufunc(ufunc, "__call__", left, right)
