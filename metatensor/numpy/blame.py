"""Telling the model's mistakes from the look-alikes' gaps. Only the first kind is a fault; the second is undecided."""

from __future__ import annotations

import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.tape import has_handle
from ..core.trees import leaves
from ..runtime.errors import OperatorError, UnsupportedOpError
from ..runtime.locations import location_of_error
from ..symbolic import Assumptions, Expr, MetaTensorError, Substitution, Term
from ..tracing.dispatch import current

# What a call with the wrong arguments raises.
ERRORS = (OperatorError, TypeError, AttributeError, ValueError, LookupError, OverflowError)
# NumPy is asked for a second opinion only where that takes no time.
_MOST_ELEMENTS = 1 << 18
# How Python and compiled code name the type that they refuse, and two refusals that a real array gets as well.
_NAMES_LOOK_ALIKE = re.compile(r"\b(Array|_Flat|Flags)\b")
_NAMESPACE = f"{__package__}.array_api"
_ALSO_OF_REAL_ARRAYS = re.compile(r"is not callable|unsupported operand|not supported between")


def numpys_own(name: str) -> Callable[..., Any] | None:
    """The real function that is registered under a name such as "linalg.solve", if there is one."""
    if name.startswith("ufunc."):
        # The caller asks NumPy, with the ufunc's own method.
        return None
    try:
        found = operator.attrgetter(name)(operator if name.startswith("__") else np)
    except AttributeError:
        return None
    return found if callable(found) else None


def raise_if_gap(
    error: Exception, name: str, real: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Raise `UnsupportedOpError` in place of `error`, if NumPy's own function works on real arrays of these shapes."""
    is_deliberate = isinstance(error, OperatorError)
    # A real draw would move the generator.
    if real is None or name.startswith("random.") or isinstance(error, UnsupportedOpError):
        return
    if isinstance(error, MetaTensorError) and not is_deliberate:
        return
    answer = _ask_numpy(real, args, kwargs)
    has_symbols = any(has_handle(leaf) and leaf._handle.value.layout.symbols for leaf in leaves((args, kwargs)))
    if isinstance(answer, Exception) and not is_deliberate and (type(answer) is type(error) or not has_symbols):
        # Its words suit the user's call better than those of a line of ours that stumbled.
        raise answer.with_traceback(None) from None
    has_stumbled = not is_deliberate and isinstance(error, AttributeError | TypeError)
    if answer is True or has_stumbled:
        reason = str(error).partition("\n")[0]
        raise UnsupportedOpError(f"np.{name} cannot be traced with these arguments ({reason})") from error


def _ask_numpy(real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | Exception | None:
    """True if the call works on arrays of ones, else what it raises. None if such a call would show nothing."""
    decider, given = current().decider, leaves((args, kwargs))
    if not isinstance(decider, Assumptions) or any(condition.reads_values for condition in decider.conditions[-1:]):
        return None
    if any(callable(leaf) and not isinstance(leaf, type) for leaf in given):
        return None
    at_witness = Substitution(decider.witness)
    counts = [at_witness(leaf._handle.value.layout.numel) for leaf in given if has_handle(leaf)]
    numbers = [at_witness(number) for number in given if isinstance(number, Term)]
    if any(isinstance(number, Term) or abs(number) > _MOST_ELEMENTS for number in counts + numbers):
        return None

    def made_real(leaf: Any) -> Any:
        if has_handle(leaf):
            layout = leaf._handle.value.layout.map_sizes(at_witness)
            return _ones(layout.shape, layout.strides, layout.dtype.name, getattr(leaf, "_is_scalar", False))
        if isinstance(leaf, np.ndarray):
            return leaf.copy("K")
        return at_witness(leaf) if isinstance(leaf, Term) else leaf

    def converted(item: Any) -> Any:
        if isinstance(item, slice):
            return slice(*map(made_real, (item.start, item.stop, item.step)))
        if isinstance(item, list | tuple):
            parts = map(converted, item)
            return list(parts) if isinstance(item, list) else tuple(parts)
        return made_real(item)

    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            real(*converted(args), **{name: converted(argument) for name, argument in kwargs.items()})
    except MetaTensorError:
        return None
    except Exception as error:
        return error
    return True


def _ones(shape: Any, strides: Any, dtype: str, is_scalar: bool) -> Any:
    """Make an array of ones with this order of axes, which decides on views. A square one is made invertible."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    array = np.ones([shape[axis] for axis in order], dtype).transpose(np.argsort(order))
    if array.ndim > 1 and shape[-1] == shape[-2] and array.dtype.kind in "fc":
        array += np.eye(shape[-1], dtype=dtype)
    return array[()] if is_scalar else array


def gap_behind(error: Exception) -> UnsupportedOpError | None:
    """The refusal to raise instead, if Python or a library raised this only because it met one of our types."""
    if isinstance(error, MetaTensorError):
        return None
    if _NAMESPACE in str(error):
        # A library has two namespaces where real arrays have one, or wants a function that only NumPy's has.
        is_ours = not isinstance(error, AttributeError) or hasattr(np, error.name or "")
    elif not isinstance(error, TypeError | AttributeError):
        is_ours = False
    elif isinstance(error, AttributeError) and isinstance(error.obj, Term):
        is_ours = hasattr(int if isinstance(error.obj, Expr) else float, error.name or "")
    elif isinstance(error, AttributeError) and has_handle(error.obj) and hasattr(np.ndarray, error.name or ""):
        is_ours = not getattr(error.obj, "_is_scalar", False) or hasattr(np.generic, error.name or "")
    else:
        is_ours = bool(_NAMES_LOOK_ALIKE.search(str(error))) and not _ALSO_OF_REAL_ARRAYS.search(str(error))
    if not is_ours:
        return None
    gap = UnsupportedOpError(f"this code needs a real array or number, and a trace has only a look-alike ({error})")
    gap.place = location_of_error(error)
    return gap
