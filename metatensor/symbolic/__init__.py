"""Symbolic sizes, conditions on them, and the choices that a trace records."""

# `sizes` goes first: it imports the modules that its operators need once `Expr` exists.
from .sizes import Dim, Expr, Size, dims, product, total  # isort: skip
from .assumptions import Assumptions, Condition, Kind, Steering
from .bounds import bounds
from .conditions import Cond, Truth, all_of, any_of, negate
from .division import ceildiv, extent, if_nonempty, maximum, minimum, where
from .errors import MetaTensorError, SpecError, UndecidedError
from .reals import Real
from .substitution import Substitution, substitute, symbols_of
from .term import Symbol, Term

__all__ = [
    "Assumptions",
    "Cond",
    "Condition",
    "Dim",
    "Expr",
    "Kind",
    "MetaTensorError",
    "Real",
    "Size",
    "SpecError",
    "Steering",
    "Substitution",
    "Symbol",
    "Term",
    "Truth",
    "UndecidedError",
    "all_of",
    "any_of",
    "bounds",
    "ceildiv",
    "dims",
    "extent",
    "if_nonempty",
    "maximum",
    "minimum",
    "negate",
    "product",
    "substitute",
    "symbols_of",
    "total",
    "where",
]
