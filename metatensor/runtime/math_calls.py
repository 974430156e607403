"""Sending a model's calls of `math` to functions that take symbolic numbers, by whatever name it calls them.

After `from math import sqrt`, no patch of the module is seen. So code that pinned a size gets a hook for its callees.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from functools import cache
from types import BuiltinFunctionType, CodeType
from typing import Any

from ..symbolic import Expr, Real
from ..symbolic.math_functions import MATH_FUNCTIONS
from .bytecode_hooks import Hook, Hooks
from .redirection import active_shims


def _has_formula(item: object) -> bool:
    return type(item) is BuiltinFunctionType and item.__self__ is math and item.__name__ in MATH_FUNCTIONS


def may_call_math(code: CodeType, namespace: Mapping[str, object]) -> bool:
    """Whether the code names a function of `math` that has a formula. `namespace` holds its globals."""
    return any(name in MATH_FUNCTIONS or _has_formula(namespace.get(name)) for name in code.co_names)


def call_math(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function of this name on the present front end's numbers. Without a symbolic one, `original` does."""
    shims = active_shims.get()
    terms = [shims.to_term(arg) for arg in args]
    is_symbolic = any(isinstance(term, Expr | Real) for term in terms)
    if kwargs or not is_symbolic or not all(isinstance(term, Expr | Real | numbers.Real) for term in terms):
        return original(*args, **kwargs)
    return shims.from_term(
        MATH_FUNCTIONS[name](*[term if isinstance(term, Expr | Real) else _plain(term) for term in terms])
    )


def _plain(number: Any) -> float:
    """Turn one of NumPy's scalars into Python's."""
    return int(number) if isinstance(number, numbers.Integral) else float(number)


@cache
def _symbolic_form(original: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        return call_math(original.__name__, original, *args, **kwargs)

    vars(function)["replaces"] = original
    return function


def _callee(callee: Any) -> object:
    return _symbolic_form(callee) if _has_formula(callee) else callee


MATH_CALLS = Hooks(callee=Hook(_callee))
